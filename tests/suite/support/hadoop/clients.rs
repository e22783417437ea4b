//! Runs Hadoop's programs, and the tests' own, against a [`Cluster`].

use std::fs;
use std::io::BufReader;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use super::{Cluster, Java, Master, OPENS, QUICK_JVM};

const SHELL_CLIENT: &str = "org.apache.hadoop.yarn.applications.distributedshell.Client";

impl Cluster {
    /// Runs a program of Hadoop's examples jar as `ann`, who has no account on this host.
    pub fn example(&self, arguments: &[&str]) -> Java {
        let (mut command, log) = self.command("root", "org.apache.hadoop.examples.ExampleDriver");
        Java {
            child: command
                .env("HADOOP_USER_NAME", "ann")
                .arg(arguments[0])
                // On Java 25, Hadoop 3.5's master makes the output directory on a thread that has lost the
                // submitter's identity, and so as its Unix user, under any NodeManager.
                .arg("-Dyarn.app.mapreduce.am.env.HADOOP_USER_NAME=ann")
                .args(&arguments[1..])
                .spawn()
                .unwrap(),
            log,
        }
    }

    /// Runs a shell script in `shared`.
    pub fn shell(&self, script: &str) {
        self.client(Command::new("sh").args(["-ec", script]))
            .succeeds();
    }

    /// Runs `hadoop fs`.
    pub fn fs(&self, user: &str, arguments: &[&str]) -> String {
        self.java(user, "org.apache.hadoop.fs.FsShell", arguments)
            .succeeds()
    }

    /// Starts a program that runs a JVM of its own.
    pub fn client(&self, command: &mut Command) -> Java {
        let log = self.log_to_file(command, "client");
        Java {
            child: command
                .env("HADOOP_CONF_DIR", self.path("conf"))
                .spawn()
                .unwrap(),
            log,
        }
    }

    /// Runs one of the classes behind the `yarn` command, such as `NodeCLI`.
    pub fn yarn(&self, class: &str, arguments: &[&str]) -> String {
        self.java(
            "root",
            &format!("org.apache.hadoop.yarn.client.cli.{class}"),
            arguments,
        )
        .succeeds()
    }

    /// Submits DistributedShell, as the user that containers run as so that they can read its files.
    pub fn distributed_shell(&self, script: &str, arguments: &[&str]) -> Java {
        let jar = self
            .jars
            .join("hadoop-yarn-applications-distributedshell-3.4.2.jar");
        let file = self.path("shared/script.sh");
        fs::write(&file, script).unwrap();
        // Not `-shell_script`, whose launch threads race to rename the file.
        let command = format!("/bin/sh {}", file.display());
        let fixed = [
            "-jar",
            jar.to_str().unwrap(),
            "-shell_command",
            &command,
            "-master_memory",
            "512",
        ];
        self.java("nobody", SHELL_CLIENT, &[&fixed, arguments].concat())
    }

    /// Starts tests/hadoop/Master.java.
    pub fn master(&self) -> Master {
        self.master_as("root")
    }

    pub fn master_as(&self, user: &str) -> Master {
        let (mut command, log) = self.command(user, "Master");
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        Master {
            answers: BufReader::new(child.stdout.take().unwrap()),
            java: Java { child, log },
        }
    }

    /// The same, with an application that it is the master of.
    pub fn application(&self) -> Master {
        self.application_of("root")
    }

    pub fn application_of(&self, user: &str) -> Master {
        let mut master = self.master_as(user);
        master.sees("RUNNING");
        let id = master.ask(&["submit"]);
        assert!(id.starts_with("application_"), "{id}");
        master
    }

    /// Runs `yarn logs` as a person would, after `kinit`. Hadoop's HTTP client takes no keytab.
    pub fn yarn_logs_after_kinit(&self, user: &str, arguments: &[&str]) -> Java {
        let (keytab, cache) = (self.realm().keytab(user), format!("tickets-{user}"));
        self.shell(&format!(
            "kinit -c {cache} -kt {} {user}; chown {user} {cache}",
            keytab.display()
        ));
        let (mut command, log) = self.command(user, "org.apache.hadoop.yarn.client.cli.LogsCLI");
        command.env("KRB5CCNAME", self.path("shared").join(cache));
        Java {
            child: command.args(arguments).spawn().unwrap(),
            log,
        }
    }

    /// Runs a class as `user`.
    pub fn java(&self, user: &str, class: &str, arguments: &[&str]) -> Java {
        let (mut command, log) = self.command(user, class);
        Java {
            child: command.args(arguments).spawn().unwrap(),
            log,
        }
    }

    fn command(&self, user: &str, class: &str) -> (Command, PathBuf) {
        self.command_in(Command::new("setpriv"), user, QUICK_JVM, class)
    }

    pub(super) fn command_in(
        &self,
        mut setpriv: Command,
        user: &str,
        options: &str,
        class: &str,
    ) -> (Command, PathBuf) {
        let account = nix::unistd::User::from_name(user).unwrap().unwrap();
        setpriv
            .args([
                format!("--reuid={}", account.uid),
                format!("--regid={}", account.gid),
            ])
            .args(["--clear-groups", "--pdeathsig=KILL"])
            .arg(self.java_home.join("bin/java"))
            .args([OPENS, "-XX:-UsePerfData"])
            .args(options.split_whitespace())
            .args(["-cp", &self.class_path()])
            .arg(format!(
                "-Djava.io.tmpdir={}",
                self.path("shared").display()
            ))
            .arg(format!("-Duser.home={}", self.path("shared").display()))
            .arg(class);
        if let Some(realm) = &self.realm {
            realm.log_in(&mut setpriv, user);
        }
        let log = self.log_to_file(&mut setpriv, class.rsplit('.').next().unwrap());
        (setpriv, log)
    }

    fn log_to_file(&self, command: &mut Command, name: &str) -> PathBuf {
        let log = tempfile::Builder::new()
            .prefix(name)
            .suffix(".log")
            .tempfile_in(self.dir.path());
        let (file, log) = log.unwrap().keep().unwrap();
        command
            .current_dir(self.path("shared"))
            .env("JAVA_HOME", &self.java_home)
            .stdin(Stdio::null());
        command.stdout(file.try_clone().unwrap()).stderr(file);
        log
    }
}
