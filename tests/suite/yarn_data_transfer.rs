//! The protection of a real DataNode's connections, with a relay in between that can tamper.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::support::hadoop::{Cluster, Master, until};
use crate::support::realm::REALM;
use crate::support::yarn::{JOBS, SMALL, Worker, assert_has};
use crate::support::{ALICE, Need, needs};

const PROTECTION: &str = "dfs.data.transfer.protection";
/// The DataNode gives this as its name, and only the node is told to go by names.
const RELAY: &str = "127.0.0.2";
const PORT: u16 = 9866;
/// Several packets, which all differ.
const LINES: u32 = 4_000;

#[derive(Clone, Copy, Default)]
enum Fault {
    #[default]
    None,
    /// The challenge offers only this.
    Offer(&'static str),
    /// The first signed message of at least this many bytes comes twice.
    Repeat(u32),
}

#[derive(Default)]
struct Relay {
    fault: Fault,
    /// The `qop` of each response to a challenge.
    chosen: Vec<String>,
    connections: Vec<TcpStream>,
}

/// One message of the handshake, without its length.
fn read_step(from: &mut TcpStream) -> io::Result<Vec<u8>> {
    let mut length = Vec::new();
    while length.last().is_none_or(|&it| it >= 0x80) {
        length.extend(read_bytes(from, 1)?);
    }
    read_bytes(from, prost::decode_length_delimiter(&length[..])?)
}

fn read_bytes(from: &mut TcpStream, count: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; count];
    from.read_exact(&mut bytes).map(|()| bytes)
}

fn write_step(to: &mut TcpStream, step: &[u8]) -> io::Result<()> {
    let mut bytes = Vec::new();
    prost::encode_length_delimiter(step.len(), &mut bytes)?;
    to.write_all(&[&bytes, step].concat())
}

fn after(bytes: &[u8], text: &str) -> usize {
    let found = bytes
        .windows(text.len())
        .position(|it| it == text.as_bytes());
    found.unwrap() + text.len()
}

fn pass_on(mut node: TcpStream, relay: &Mutex<Relay>) -> io::Result<()> {
    let fault = relay.lock().unwrap().fault;
    relay.lock().unwrap().connections.push(node.try_clone()?);
    let mut data_node = TcpStream::connect(("127.0.0.1", PORT))?;
    data_node.write_all(&read_bytes(&mut node, 4)?)?;
    write_step(&mut data_node, &read_step(&mut node)?)?;
    let mut challenge = read_step(&mut data_node)?;
    if let Fault::Offer(level) = fault {
        let start = after(&challenge, "qop=\"");
        let length = after(&challenge[start..], "\"");
        let list = format!("{:,<length$}", format!("{level}\""));
        challenge[start..][..length].copy_from_slice(list.as_bytes());
    }
    write_step(&mut node, &challenge)?;
    let response = read_step(&mut node)?;
    let chosen = &response[after(&response, ",qop=")..];
    let chosen = String::from_utf8_lossy(&chosen[..after(chosen, ",") - 1]);
    relay.lock().unwrap().chosen.push(chosen.into());
    write_step(&mut data_node, &response)?;
    write_step(&mut node, &read_step(&mut data_node)?)?;

    let (mut from, mut to) = (node.try_clone()?, data_node.try_clone()?);
    thread::spawn(move || (io::copy(&mut from, &mut to), to.shutdown(Shutdown::Both)));
    if let Fault::Repeat(least) = fault {
        loop {
            let length = read_bytes(&mut data_node, 4)?;
            let count = u32::from_be_bytes(length[..].try_into().unwrap());
            let message = [length, read_bytes(&mut data_node, count as usize)?].concat();
            if count >= least {
                node.write_all(&message.repeat(2))?;
                break;
            }
            node.write_all(&message)?;
        }
    }
    io::copy(&mut data_node, &mut node)?;
    node.shutdown(Shutdown::Both)
}

struct Rig {
    master: Master,
    worker: Worker,
    relay: Arc<Mutex<Relay>>,
    fetches: u32,
}

impl Rig {
    fn start(core: &[(&str, &str)]) -> Option<Rig> {
        (needs(Need::Hadoop) && needs(Need::Kerberos)).then_some(())?;
        let principal = format!("root/localhost@{REALM}");
        let behind_relay = [
            ("dfs.datanode.hostname", RELAY),
            ("dfs.datanode.address", &format!("127.0.0.1:{PORT}")),
            ("dfs.datanode.kerberos.principal", &principal),
            // The ResourceManager then obtains the application's HDFS token.
            ("yarn.resourcemanager.proxy-user-privileges.enabled", "true"),
            ("hadoop.proxyuser.rm.hosts", "*"),
            ("hadoop.proxyuser.rm.users", "*"),
            SMALL,
        ];
        let cluster = Cluster::kerberized_with_hdfs(&[&JOBS[..], &behind_relay, core].concat());
        let listener = TcpListener::bind((RELAY, PORT)).unwrap();
        let relay = Arc::<Mutex<Relay>>::default();
        let shared = relay.clone();
        thread::spawn(move || {
            for node in listener.incoming().flatten() {
                let relay = shared.clone();
                thread::spawn(move || pass_on(node, &relay));
            }
        });
        let worker = Worker::join(cluster, "")?;
        let lines = String::from_iter((0..LINES).map(|it| format!("{it}\n")));
        fs::write(worker.cluster.path("shared/lines"), lines).unwrap();
        Some(Rig {
            master: worker.cluster.application_of(ALICE),
            worker,
            relay,
            fetches: 0,
        })
    }

    fn configure_node(&mut self, levels: &str, encrypt: bool) {
        self.worker.cluster.configure(&[
            ("dfs.client.use.datanode.hostname", "true"),
            ("dfs.encrypt.data.transfer", &encrypt.to_string()),
            (PROTECTION, levels),
        ]);
        self.worker.restart();
    }

    fn set_fault(&self, fault: Fault) {
        let mut relay = self.relay.lock().unwrap();
        (relay.fault, relay.chosen) = (fault, Vec::new());
        // The node would use them again.
        for connection in relay.connections.drain(..) {
            let _ = connection.shutdown(Shutdown::Both);
        }
    }

    /// Localizes a new file. Gives the level that was chosen, or else the diagnostics.
    fn fetch(&mut self, fault: Fault) -> Result<String, String> {
        self.set_fault(fault);
        self.fetches += 1;
        let path = format!("/lines{}", self.fetches);
        assert_eq!(self.master.ask(&["fs", "-put", "lines", &path]), "status 0");
        let original = self.worker.cluster.path("shared/lines");
        let id = self.master.launch(
            &format!("cmp lines {}", original.display()),
            &[&format!(
                "resource=lines,hdfs://localhost:8020{path},FILE,PRIVATE"
            )],
        );
        match self.master.outcome(&id) {
            (0, _) => Ok(self.relay.lock().unwrap().chosen.join(" ")),
            (-1000, diagnostics) => Err(diagnostics),
            other => panic!("the container ran on a wrong file: {other:?}"),
        }
    }

    #[track_caller]
    fn assert_refuses_offer(&mut self, level: &'static str, words: &str) {
        assert_has(&self.fetch(Fault::Offer(level)).unwrap_err(), words);
        assert_eq!(self.relay.lock().unwrap().chosen, [""; 0]);
    }
}

#[test]
fn a_data_node_can_neither_lower_the_protection_nor_repeat_a_message() {
    let Some(mut rig) = Rig::start(&[(PROTECTION, "authentication,integrity,privacy")]) else {
        return;
    };
    rig.configure_node("authentication", false);
    assert_eq!(rig.fetch(Fault::None).unwrap(), "auth");

    rig.configure_node("integrity,privacy", false);
    assert_eq!(rig.fetch(Fault::None).unwrap(), "auth-int");
    rig.assert_refuses_offer("auth", "it offers only authentication");
    // A whole packet. Once some of the file has come, the node connects again for the rest.
    match rig.fetch(Fault::Repeat(4096)) {
        Ok(chosen) => assert_has(&chosen, "auth-int auth-int"),
        Err(diagnostics) => assert_has(&diagnostics, "repeated or lost"),
    }
    assert_has(
        &rig.fetch(Fault::Repeat(0)).unwrap_err(),
        "repeated or lost",
    );

    // With no list, and no key from the NameNode, the library would begin in the clear.
    rig.configure_node(" ", true);
    assert_has(&rig.fetch(Fault::None).unwrap_err(), "would skip SASL");

    rig.configure_node("privacy", false);
    assert_eq!(rig.fetch(Fault::None).unwrap(), "auth-conf");
    rig.assert_refuses_offer("auth-int", &format!("this node's {PROTECTION} is privacy"));

    // Nor do the logs go out under less.
    rig.set_fault(Fault::Offer("auth"));
    assert_eq!(rig.master.ask(&["finish"]), "ok");
    until("the upload to be refused", || {
        rig.worker.agent().log().contains("it offers only authentication, and this node's dfs.data.transfer.protection is privacy")
    });
    assert_eq!(rig.relay.lock().unwrap().chosen, [""; 0]);
}

mod slow {
    use super::*;

    #[test]
    fn a_name_node_that_asks_for_encryption_gets_it() {
        let Some(mut rig) = Rig::start(&[
            ("dfs.encrypt.data.transfer", "true"),
            (
                "dfs.encrypt.data.transfer.cipher.suites",
                "AES/CTR/NoPadding",
            ),
        ]) else {
            return;
        };
        // The node's own files ask for less.
        rig.configure_node("authentication", false);
        assert_eq!(rig.fetch(Fault::None).unwrap(), "auth-conf");
        rig.assert_refuses_offer("auth", "the NameNode's dfs.encrypt.data.transfer is true");
    }
}
