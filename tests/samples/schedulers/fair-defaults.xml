<!-- The defaults bind the root too. -->
<allocations>
  <queueMaxAppsDefault>4</queueMaxAppsDefault>
  <queueMaxResourcesDefault>51200 mb, 100 vcores</queueMaxResourcesDefault>
  <queue name="batch"><maxRunningApps>9</maxRunningApps></queue>
  <queue name="eng"/>
</allocations>
