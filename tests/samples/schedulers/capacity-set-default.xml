<!-- A rule changes the default queue for one user. -->
<configuration>
  <property><name>yarn.scheduler.capacity.root.queues</name><value>default,batch</value></property>
  <property><name>yarn.scheduler.capacity.root.default.capacity</name><value>90</value></property>
  <property><name>yarn.scheduler.capacity.root.batch.capacity</name><value>10</value></property>
  <property><name>yarn.scheduler.capacity.mapping-rule-format</name><value>json</value></property>
  <property><name>yarn.scheduler.capacity.mapping-rule-json</name><value>{"rules": [{"type": "application", "matches": "nightly", "policy": "reject"}, {"type": "user", "matches": "ann", "policy": "setDefaultQueue", "value": "batch"}, {"type": "user", "matches": "*", "policy": "defaultQueue"}]}</value></property>
</configuration>
