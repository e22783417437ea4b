import java.nio.file.Files;
import org.apache.hadoop.conf.Configuration;
import org.apache.hadoop.fs.FileContext;
import org.apache.hadoop.fs.Path;
import org.apache.hadoop.yarn.api.records.LocalResource;
import org.apache.hadoop.yarn.api.records.LocalResourceType;
import org.apache.hadoop.yarn.api.records.LocalResourceVisibility;
import org.apache.hadoop.yarn.api.records.URL;
import org.apache.hadoop.yarn.util.FSDownload;

/**
 * Localizes resources with the NodeManager's own code. Takes a file with a line URL,TYPE,VISIBILITY[,PATTERN]
 * for each, and a directory. Resource number N goes to the directory N in that, unless Hadoop refuses it.
 */
public final class Unpack {
  private Unpack() {}

  public static void main(String[] arguments) throws Exception {
    Configuration conf = new Configuration();
    FileContext files = FileContext.getLocalFSFileContext(conf);
    int number = 0;
    for (String line : Files.readAllLines(java.nio.file.Path.of(arguments[0]))) {
      String[] parts = line.split(",", 4);
      Path source = new Path(parts[0]);
      LocalResource resource = LocalResource.newInstance(URL.fromPath(source),
          LocalResourceType.valueOf(parts[1]), LocalResourceVisibility.valueOf(parts[2]), -1,
          source.getFileSystem(conf).getFileStatus(source).getModificationTime(), parts.length > 3 ? parts[3] : null);
      try {
        new FSDownload(files, null, conf, new Path(arguments[1], Integer.toString(number++)), resource).call();
      } catch (Exception refusal) {
        System.out.println(line + ": " + refusal + ": " + refusal.getCause());
      }
    }
  }
}
