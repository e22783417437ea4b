import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardCopyOption;
import java.security.PrivilegedExceptionAction;
import java.util.ArrayList;
import java.util.Comparator;
import java.util.List;
import java.util.Map;
import java.util.function.BooleanSupplier;
import org.apache.hadoop.metrics2.lib.DefaultMetricsSystem;
import org.apache.hadoop.security.GroupMappingServiceProvider;
import org.apache.hadoop.security.Groups;
import org.apache.hadoop.security.UserGroupInformation;
import org.apache.hadoop.yarn.api.protocolrecords.GetNewApplicationRequest;
import org.apache.hadoop.yarn.api.protocolrecords.KillApplicationRequest;
import org.apache.hadoop.yarn.api.protocolrecords.SubmitApplicationRequest;
import org.apache.hadoop.yarn.api.records.ApplicationId;
import org.apache.hadoop.yarn.api.records.ApplicationSubmissionContext;
import org.apache.hadoop.yarn.api.records.ContainerLaunchContext;
import org.apache.hadoop.yarn.api.records.NodeId;
import org.apache.hadoop.yarn.api.records.Resource;
import org.apache.hadoop.yarn.api.records.ResourceOption;
import org.apache.hadoop.yarn.conf.YarnConfiguration;
import org.apache.hadoop.yarn.exceptions.YarnException;
import org.apache.hadoop.yarn.security.YarnAuthorizationProvider;
import org.apache.hadoop.yarn.server.api.protocolrecords.RegisterNodeManagerRequest;
import org.apache.hadoop.yarn.server.resourcemanager.ClusterMetrics;
import org.apache.hadoop.yarn.server.resourcemanager.ResourceManager;
import org.apache.hadoop.yarn.server.resourcemanager.recovery.RMStateStore.RMState;
import org.apache.hadoop.yarn.server.resourcemanager.rmapp.RMApp;
import org.apache.hadoop.yarn.server.resourcemanager.rmapp.RMAppState;
import org.apache.hadoop.yarn.server.resourcemanager.rmapp.attempt.RMAppAttemptState;
import org.apache.hadoop.yarn.server.resourcemanager.scheduler.AbstractYarnScheduler;
import org.apache.hadoop.yarn.server.resourcemanager.scheduler.QueueMetrics;
import org.apache.hadoop.yarn.server.resourcemanager.scheduler.capacity.AbstractCSQueue;
import org.apache.hadoop.yarn.server.resourcemanager.scheduler.capacity.AutoCreatedLeafQueue;
import org.apache.hadoop.yarn.server.resourcemanager.scheduler.capacity.CSQueue;
import org.apache.hadoop.yarn.server.resourcemanager.scheduler.capacity.CapacityScheduler;
import org.apache.hadoop.yarn.server.resourcemanager.scheduler.fair.FSQueue;
import org.apache.hadoop.yarn.server.resourcemanager.scheduler.fair.FairScheduler;
import org.apache.hadoop.yarn.server.webproxy.ProxyCA;
import org.apache.hadoop.yarn.util.Records;
import org.apache.hadoop.yarn.util.YarnVersionInfo;
import org.apache.hadoop.yarn.util.resource.DominantResourceCalculator;
import org.apache.log4j.Level;
import org.apache.log4j.Logger;

/**
 * Runs one ResourceManager after another in this JVM, and answers each line of a file, whose fields
 * are separated by tabs:
 *
 * <ul>
 *   <li>`load fair|capacity FILE` starts one on that scheduler's file, with one node.
 *   <li>`submit USER GROUPS QUEUE` gives the queue in which an application is accepted.
 *   <li>`queues` gives each queue's name, its share and maximum in megabytes, and the most
 *       applications that it runs.
 * </ul>
 */
public final class Schedulers {
  private static final int NODE_SIZE = 102_400;
  /** Holds the web proxy's keys. Making new ones would take most of each start. */
  private static final RMState STATE = new RMState();

  private static volatile List<String> groups = List.of();
  private static ResourceManager manager;
  private static Path loaded;

  private Schedulers() {}

  /** Whoever is asked about has the groups of the last `submit`. */
  public static final class GivenGroups implements GroupMappingServiceProvider {
    public GivenGroups() {}

    @Override
    public List<String> getGroups(String user) {
      return groups;
    }

    @Override
    public void cacheGroupsRefresh() {}

    @Override
    public void cacheGroupsAdd(List<String> names) {}
  }

  public static void main(String[] arguments) throws Exception {
    DefaultMetricsSystem.setMiniClusterMode(true);
    Logger.getRootLogger().setLevel(Level.FATAL);
    ProxyCA authority = new ProxyCA();
    authority.init();
    STATE.getProxyCAState().setCaCert(authority.getCaCert());
    STATE.getProxyCAState().setCaPrivateKey(authority.getCaKeyPair().getPrivate());
    int status = 1;
    try {
      for (String line : Files.readAllLines(Path.of(arguments[0]))) {
        String[] words = line.split("\t");
        String answer =
            switch (words[0]) {
              case "load" -> load(words[1].equals("fair"), Path.of(words[2]));
              case "submit" -> manager == null ? "not loaded" : submit(words[1], words[2], words[3]);
              default -> manager == null ? "not loaded" : queues();
            };
        System.out.println("=> " + answer.replace('\n', ' '));
      }
      status = 0;
    } catch (Exception failure) {
      failure.printStackTrace();
    }
    // The ResourceManager's threads would keep the JVM alive.
    Runtime.getRuntime().halt(status);
  }

  private static String load(boolean isFair, Path file) throws Exception {
    System.out.println("loading " + file);
    loaded = file;
    if (manager != null) {
      manager.stop();
    }
    QueueMetrics.clearQueueMetrics();
    ClusterMetrics.destroy();
    YarnAuthorizationProvider.destroy();
    DefaultMetricsSystem.shutdown();
    YarnConfiguration conf = new YarnConfiguration();
    conf.set("hadoop.security.group.mapping", GivenGroups.class.getName());
    Groups.getUserToGroupsMappingService(conf);
    if (isFair) {
      conf.set(YarnConfiguration.RM_SCHEDULER, FairScheduler.class.getName());
      conf.set("yarn.scheduler.fair.allocation.file", file.toAbsolutePath().toString());
    } else {
      // Hadoop's default one does not start on a cluster that has GPUs.
      conf.set("yarn.scheduler.capacity.resource-calculator", DominantResourceCalculator.class.getName());
      Path onClassPath = Path.of(conf.getResource("capacity-scheduler.xml").toURI());
      Files.copy(file, onClassPath, StandardCopyOption.REPLACE_EXISTING);
    }
    manager =
        new ResourceManager() {
          @Override
          protected void startWepApp() {}
        };
    try {
      manager.init(conf);
      manager.getRMContext().getProxyCAManager().recover(STATE);
      manager.start();
    } catch (RuntimeException refusal) {
      manager.stop();
      manager = null;
      StringBuilder causes = new StringBuilder("refused");
      for (Throwable cause = refusal; cause != null; cause = cause.getCause()) {
        causes.append(": ").append(cause.getMessage());
      }
      return causes.toString();
    }
    RegisterNodeManagerRequest node = Records.newRecord(RegisterNodeManagerRequest.class);
    node.setNodeId(NodeId.newInstance("localhost", 1));
    node.setResource(Resource.newInstance(NODE_SIZE, NODE_SIZE));
    node.setNMVersion(YarnVersionInfo.getVersion());
    manager.getResourceTrackerService().registerNodeManager(node);
    await(() -> manager.getResourceScheduler().getNumClusterNodes() > 0);
    return "loaded";
  }

  private static String submit(String user, String itsGroups, String queue) throws Exception {
    groups = List.of(itsGroups.split(","));
    Groups.getUserToGroupsMappingService().refresh();
    PrivilegedExceptionAction<String> action = () -> runAndKill(queue);
    String answer = UserGroupInformation.createRemoteUser(user).doAs(action);
    removeQueuesMadeOnTheFly();
    return answer;
  }

  private static String runAndKill(String queue) throws Exception {
    var service = manager.getClientRMService();
    ApplicationId id =
        service.getNewApplication(GetNewApplicationRequest.newInstance()).getApplicationId();
    ApplicationSubmissionContext context = Records.newRecord(ApplicationSubmissionContext.class);
    context.setApplicationId(id);
    context.setQueue(queue);
    // A job that nodeward places has no name for a rule to go by.
    context.setApplicationName("");
    context.setUnmanagedAM(true);
    context.setAMContainerSpec(
        ContainerLaunchContext.newInstance(Map.of(), Map.of(), List.of(), Map.of(), null, Map.of()));
    try {
      service.submitApplication(SubmitApplicationRequest.newInstance(context));
    } catch (YarnException refusal) {
      return "refused: " + refusal.getMessage();
    }
    RMApp application = manager.getRMContext().getRMApps().get(id);
    await(() -> application.getState() == RMAppState.FAILED || isLaunched(application));
    if (application.getState() == RMAppState.FAILED) {
      return "refused: " + application.getDiagnostics();
    }
    var accepted = ((AbstractYarnScheduler<?, ?>) manager.getResourceScheduler()).getSchedulerApplications();
    var landed = accepted.get(id).getQueue();
    service.forceKillApplication(KillApplicationRequest.newInstance(id));
    await(() -> !accepted.containsKey(id));
    return landed instanceof CSQueue it ? it.getQueuePath() : landed.getQueueName();
  }

  private static boolean isLaunched(RMApp application) {
    var attempt = application.getCurrentAppAttempt();
    return attempt != null && attempt.getAppAttemptState() == RMAppAttemptState.LAUNCHED;
  }

  /** Hadoop does so after a while. Done at once, no answer depends on the questions before it. */
  private static void removeQueuesMadeOnTheFly() throws Exception {
    if (manager.getResourceScheduler() instanceof FairScheduler fair) {
      fair.getQueueManager().removeEmptyDynamicQueues();
      return;
    }
    var capacity = (CapacityScheduler) manager.getResourceScheduler();
    var queues = new ArrayList<>(capacity.getCapacitySchedulerQueueManager().getQueues().values());
    queues.sort(Comparator.comparing(CSQueue::getQueuePath).reversed());
    for (CSQueue queue : queues) {
      if (queue instanceof AutoCreatedLeafQueue) {
        // Only a new start gets rid of one of these.
        load(false, loaded);
        return;
      } else if (((AbstractCSQueue) queue).isDynamicQueue()) {
        capacity.removeQueue(queue);
      }
    }
  }

  private static String queues() throws Exception {
    List<String> fields = new ArrayList<>();
    if (manager.getResourceScheduler() instanceof FairScheduler fair) {
      await(() -> fair.getQueueManager().getRootQueue().getSteadyFairShare().getMemorySize() > 0);
      fair.update();
      for (FSQueue it : fair.getQueueManager().getQueues()) {
        fields.add(describe(it.getName(), it.getSteadyFairShare(), it.getMaxShare(), it.getMaxRunningApps()));
      }
    } else {
      var capacity = (CapacityScheduler) manager.getResourceScheduler();
      await(() -> capacity.getRootQueue().getEffectiveCapacity("").getMemorySize() > 0);
      // This waits for the scheduler's lock, which is held until the node has been shared out.
      capacity.updateNodeResource(manager.getRMContext().getRMNodes().values().iterator().next(),
          ResourceOption.newInstance(Resource.newInstance(NODE_SIZE, NODE_SIZE), -1));
      for (CSQueue it : capacity.getCapacitySchedulerQueueManager().getQueues().values()) {
        var quotas = it.getQueueResourceQuotas();
        int running = ((AbstractCSQueue) it).getMaxParallelApps();
        fields.add(describe(it.getQueuePath(), quotas.getEffectiveMinResource(), quotas.getEffectiveMaxResource(), running));
      }
    }
    return String.join("\t", fields);
  }

  private static String describe(String name, Resource share, Resource most, int running) {
    return "%s,%d,%d,%d".formatted(name, share.getMemorySize(), Math.min(most.getMemorySize(), NODE_SIZE), running);
  }

  private static void await(BooleanSupplier condition) throws InterruptedException {
    while (!condition.getAsBoolean()) {
      Thread.sleep(1);
    }
  }
}
