<!-- An amount, a percentage of what that leaves, and weights for the rest. -->
<configuration>
  <property><name>yarn.scheduler.capacity.legacy-queue-mode.enabled</name><value>false</value></property>
  <property><name>yarn.scheduler.capacity.root.queues</name><value>default,spare,half,fixed</value></property>
  <property><name>yarn.scheduler.capacity.root.fixed.capacity</name><value>[memory=8Gi,vcores=4]</value></property>
  <property><name>yarn.scheduler.capacity.root.half.capacity</name><value>50</value></property>
  <property><name>yarn.scheduler.capacity.root.default.capacity</name><value>3w</value></property>
  <property><name>yarn.scheduler.capacity.root.spare.capacity</name><value>1w</value></property>
</configuration>
