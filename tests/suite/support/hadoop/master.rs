//! The test's end of tests/hadoop/Master.java.

use std::io::{BufRead, BufReader, Write};
use std::process::ChildStdout;
use std::time::{Duration, Instant};

use super::Java;

/// An ApplicationMaster that does as it is told.
pub struct Master {
    pub(super) java: Java,
    pub(super) answers: BufReader<ChildStdout>,
}

impl Master {
    pub fn ask(&mut self, words: &[&str]) -> String {
        writeln!(
            self.java.child.stdin.as_ref().unwrap(),
            "{}",
            words.join("\t")
        )
        .unwrap();
        let mut answer = String::new();
        assert_ne!(
            self.answers.read_line(&mut answer).unwrap(),
            0,
            "the ApplicationMaster ended"
        );
        answer.trim_end().into()
    }

    /// Waits until the ResourceManager's list of nodes holds `text`, and gives the list.
    #[track_caller]
    pub fn sees(&mut self, text: &str) -> String {
        let deadline = Instant::now() + Duration::from_secs(60);
        loop {
            let nodes = self.ask(&["nodes"]);
            if nodes.contains(text) {
                return nodes;
            }
            assert!(
                Instant::now() < deadline,
                "{text:?} never showed in {nodes:?}"
            );
            std::thread::sleep(Duration::from_millis(100));
        }
    }

    #[track_caller]
    pub fn allocate(&mut self, megabytes: u32) -> String {
        let id = self.ask(&["allocate", &megabytes.to_string(), "60000"]);
        assert!(id.starts_with("container_"), "{id}");
        id
    }

    /// Asks for a container of 64 MB, or the scheduler's minimum, and starts it.
    #[track_caller]
    pub fn launch(&mut self, command: &str, options: &[&str]) -> String {
        let id = self.allocate(64);
        assert_eq!(
            self.ask(&[&["start", &id, &format!("command={command}")], options].concat()),
            "ok"
        );
        id
    }

    /// The exit status and diagnostics that the ResourceManager passes on.
    #[track_caller]
    pub fn outcome(&mut self, id: &str) -> (i32, String) {
        let answer = self.ask(&["await", id]);
        let (status, diagnostics) = answer.split_once(' ').unwrap_or((&answer, ""));
        (
            status.parse().unwrap_or_else(|_| panic!("{id}: {answer}")),
            diagnostics.into(),
        )
    }
}
