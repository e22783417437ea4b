<!-- Each group gets a queue from a template. -->
<configuration>
  <property><name>yarn.scheduler.capacity.root.queues</name><value>default,units</value></property>
  <property><name>yarn.scheduler.capacity.root.default.capacity</name><value>20</value></property>
  <property><name>yarn.scheduler.capacity.root.units.capacity</name><value>80</value></property>
  <property><name>yarn.scheduler.capacity.root.units.auto-create-child-queue.enabled</name><value>true</value></property>
  <property><name>yarn.scheduler.capacity.root.units.leaf-queue-template.capacity</name><value>5</value></property>
  <property><name>yarn.scheduler.capacity.root.units.leaf-queue-template.maximum-capacity</name><value>50</value></property>
  <property><name>yarn.scheduler.capacity.queue-mappings</name><value>u:%user:units.%primary_group</value></property>
  <property><name>yarn.scheduler.capacity.max-parallel-apps</name><value>7</value></property>
  <property><name>yarn.scheduler.capacity.root.units.max-parallel-apps</name><value>12</value></property>
</configuration>
