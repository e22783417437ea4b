<!-- A capacity for each resource, and maximums that are parts of the one above. -->
<configuration>
  <property><name>yarn.scheduler.capacity.legacy-queue-mode.enabled</name><value>false</value></property>
  <property><name>yarn.scheduler.capacity.root.queues</name><value>default,units</value></property>
  <property><name>yarn.scheduler.capacity.root.default.capacity</name><value>[memory=40%,vcores=2w]</value></property>
  <property><name>yarn.scheduler.capacity.root.units.capacity</name><value>[memory=60%, vcores=3w]</value></property>
  <property><name>yarn.scheduler.capacity.root.units.maximum-capacity</name><value>[memory=81920,vcores=100%]</value></property>
  <property><name>yarn.scheduler.capacity.root.units.queues</name><value>eng,ops</value></property>
  <property><name>yarn.scheduler.capacity.root.units.eng.capacity</name><value>[memory=1w,vcores=1w]</value></property>
  <property><name>yarn.scheduler.capacity.root.units.eng.maximum-capacity</name><value>[memory=50%,vcores=50%]</value></property>
  <property><name>yarn.scheduler.capacity.root.units.ops.capacity</name><value>[memory=2w,vcores=1w]</value></property>
</configuration>
