<!-- As in Cloudera Manager's default policy, no job reaches the last rule. -->
<allocations>
  <queue name="users" type="parent"/>
  <queue name="default"/>
  <queuePlacementPolicy>
    <rule name="specified"/>
    <rule name="nestedUserQueue"><rule name="default" queue="users"/></rule>
    <rule name="default"/>
  </queuePlacementPolicy>
</allocations>
