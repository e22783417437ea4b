<!-- A mapping finds a nested leaf by its last part, and there is no default queue. -->
<configuration>
  <property><name>yarn.scheduler.capacity.root.queues</name><value>batch,units</value></property>
  <property><name>yarn.scheduler.capacity.root.batch.capacity</name><value>60</value></property>
  <property><name>yarn.scheduler.capacity.root.units.capacity</name><value>40</value></property>
  <property><name>yarn.scheduler.capacity.root.units.queues</name><value>eng,ops</value></property>
  <property><name>yarn.scheduler.capacity.root.units.eng.capacity</name><value>75</value></property>
  <property><name>yarn.scheduler.capacity.root.units.ops.capacity</name><value>25</value></property>
  <property><name>yarn.scheduler.capacity.queue-mappings</name><value>u:%user:%primary_group</value></property>
</configuration>
