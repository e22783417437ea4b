//! Follows one connection of the HDFS library from outside, with none of its keys.
//!
//! With a DataNode, the client sends a magic number and an empty message. DIGEST-MD5's challenge,
//! response and proof follow in the clear. Each signed message then has its length before it and
//! its sequence number at its end, where the signature, which the library does check, covers it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use prost::Message;

use crate::hadoop::sasl::{Protection, qop};

const PROTECTION: &str = "dfs.data.transfer.protection";
const ENCRYPTION: &str = "dfs.encrypt.data.transfer";
const SASL_MAGIC: [u8; 4] = 0xdead_beef_u32.to_be_bytes();
/// What a connection without SASL begins with.
const TRANSFER_VERSION: [u8; 2] = 28u16.to_be_bytes();
const MAX_HANDSHAKE_BYTES: usize = 64 << 10;
/// A signature, a type and a sequence number.
const TRAILER_BYTES: u32 = 16;

/// The protection that this node's settings ask of DataNodes.
pub struct Required {
    /// In order of preference. Empty if they ask for none.
    levels: Vec<Protection>,
    /// The setting, for a refusal to quote.
    setting: String,
}

#[derive(Default)]
pub enum Connection {
    #[default]
    New,
    /// With as much of the DataNode's message as has come.
    AwaitsChallenge(Vec<u8>),
    AwaitsResponse,
    AwaitsProof(Protection, Vec<u8>),
    Signed(Sequence),
    /// It is not a DataNode's, or there are no sequence numbers on it.
    Passed,
    Refused,
}

/// Where the DataNode's stream of signed messages has got to.
#[derive(Default)]
pub struct Sequence {
    /// The number that is due next.
    due: u32,
    /// Whether a message is passing, and not its length.
    in_message: bool,
    /// The message's length, how many bytes of it or of its length have passed, and the last four.
    length: u32,
    passed: u32,
    last: u32,
}

/// Hadoop's `DataTransferEncryptorMessageProto`.
#[derive(Message)]
struct Step {
    #[prost(bytes, tag = "2")]
    payload: Vec<u8>,
    #[prost(bytes, repeated, tag = "4")]
    ciphers: Vec<Vec<u8>>,
}

impl Required {
    pub fn of(settings: &BTreeMap<String, String>) -> Result<Required> {
        let is = |key, value| {
            settings
                .get(key)
                .is_some_and(|it: &String| it.eq_ignore_ascii_case(value))
        };
        if is(ENCRYPTION, "true") {
            return Ok(Required {
                levels: vec![Protection::Privacy],
                setting: format!("{ENCRYPTION} is true"),
            });
        }
        // As in Hadoop, the list has no effect without Kerberos.
        let list = settings
            .get(PROTECTION)
            .filter(|_| is("hadoop.security.authentication", "kerberos"));
        let list = list.map_or("", String::as_str);
        let items = list
            .split([',', '\n'])
            .map(str::trim)
            .filter(|it| !it.is_empty());
        let levels: Result<_> = items.map(str::parse).collect();
        Ok(Required {
            levels: levels.with_context(|| format!("{PROTECTION} is {list:?}"))?,
            setting: format!("{PROTECTION} is {list}"),
        })
    }

    fn is_met_by(&self, level: Protection) -> bool {
        self.levels.iter().min().is_none_or(|&least| level >= least)
    }

    /// Leaves in a challenge only the level that Hadoop's client would choose, since the library
    /// takes the strongest. Commas, which mean nothing there, keep its length.
    fn narrow(&self, challenge: &mut [u8]) -> Option<()> {
        const START: &[u8] = b"qop=\"";
        let start = challenge.windows(START.len()).position(|it| it == START)? + START.len();
        let length = challenge[start..].iter().position(|&it| it == b'"')?;
        let list = &mut challenge[start..=start + length];
        let is_offered = |name: &&str| {
            list[..length]
                .split(|&it| it == b',')
                .any(|it| it == name.as_bytes())
        };
        let chosen = self.levels.iter().copied().map(qop).find(is_offered)?;
        list.fill(b',');
        list[..chosen.len()].copy_from_slice(chosen.as_bytes());
        list[chosen.len()] = b'"';
        Some(())
    }

    /// The level that the library's response to the challenge has chosen, if that is enough.
    fn approve(&self, response: &[u8]) -> Result<Protection> {
        let response = String::from_utf8(Step::decode_length_delimited(response)?.payload)?;
        // The middle quotes the DataNode, which could put anything there. The ends are the library's.
        let user = response.split('"').nth(1).unwrap_or_default();
        let chosen = response
            .rsplit_once(",qop=")
            .and_then(|(_, end)| end.split(',').next());
        let level = Protection::ALL
            .into_iter()
            .find(|&it| Some(qop(it)) == chosen);
        let level = level.context("no protection was chosen")?;
        // A token's user is one word. That of an encryption key from the NameNode is three.
        ensure!(
            level == Protection::Privacy || !user.contains(' '),
            "it offers only {level}, and the NameNode's {ENCRYPTION} is true"
        );
        ensure!(
            self.is_met_by(level),
            "it offers only {level}, and this node's {}; make them agree",
            self.setting
        );
        Ok(level)
    }
}

impl Connection {
    /// Checks what the library is about to send to the peer's `port`.
    pub fn send(
        &mut self,
        bytes: &[u8],
        required: &Required,
        port: impl FnOnce() -> Option<u16>,
    ) -> Result<()> {
        *self = match self {
            Connection::New if bytes.starts_with(&SASL_MAGIC) => {
                Connection::AwaitsChallenge(Vec::new())
            }
            Connection::New if bytes.starts_with(&TRANSFER_VERSION) => {
                // Hadoop takes a port that only root can open as proof of who listens there.
                let is_proved = port().is_some_and(|it| it < 1024);
                ensure!(
                    required.levels.is_empty()
                        || (is_proved && required.is_met_by(Protection::Authentication)),
                    "the connection would skip SASL, and this node's {}; \
                     set that on the NameNode and the DataNodes too, with dfs.datanode.address on a port over 1023",
                    required.setting
                );
                Connection::Passed
            }
            Connection::New => Connection::Passed,
            Connection::AwaitsResponse => {
                Connection::AwaitsProof(required.approve(bytes)?, Vec::new())
            }
            _ => return Ok(()),
        };
        Ok(())
    }

    /// Checks what has come for the library, in pieces of any size.
    pub fn receive(&mut self, bytes: &mut [u8], required: &Required) -> Result<()> {
        match self {
            Connection::AwaitsChallenge(start) => {
                if complete(start, bytes)?.is_some() {
                    required.narrow(bytes);
                    *self = Connection::AwaitsResponse;
                }
            }
            Connection::AwaitsResponse => bail!("it spoke out of turn"),
            Connection::AwaitsProof(level, start) => {
                if let Some(proof) = complete(start, bytes)? {
                    *self = match (*level, proof.ciphers.is_empty()) {
                        // No layer, or AES, which is one stream and has no messages.
                        (Protection::Authentication, _) | (Protection::Privacy, false) => {
                            Connection::Passed
                        }
                        (_, true) => Connection::Signed(Sequence::default()),
                        (_, false) => bail!("it chose a cipher that was not offered"),
                    };
                }
            }
            Connection::Signed(sequence) => sequence.follow(bytes)?,
            Connection::New | Connection::Passed | Connection::Refused => {}
        }
        Ok(())
    }
}

/// Adds `bytes` to the `start` of a message, and gives the message once it is whole.
fn complete(start: &mut Vec<u8>, bytes: &[u8]) -> Result<Option<Step>> {
    start.extend_from_slice(bytes);
    ensure!(
        start.len() <= MAX_HANDSHAKE_BYTES,
        "its handshake is too long"
    );
    let mut body = &start[..];
    match prost::decode_length_delimiter(&mut body) {
        Ok(length) if body.len() >= length => {
            // The library would drop what follows, and so count its messages from another place.
            ensure!(body.len() == length, "it spoke out of turn");
            Ok(Some(
                Step::decode(body).context("its handshake is malformed")?,
            ))
        }
        _ => Ok(None),
    }
}

impl Sequence {
    fn follow(&mut self, mut bytes: &[u8]) -> Result<()> {
        const ALTERED: &str = "a message was altered, repeated or lost on its way";
        while !bytes.is_empty() {
            let whole = if self.in_message { self.length } else { 4 };
            let piece;
            (piece, bytes) = bytes.split_at(bytes.len().min((whole - self.passed) as usize));
            for &byte in &piece[piece.len().saturating_sub(4)..] {
                self.last = (self.last << 8) | u32::from(byte);
            }
            self.passed += piece.len() as u32;
            if self.passed < whole {
                break;
            }
            if self.in_message {
                ensure!(self.last == self.due, ALTERED);
                self.due = (self.due.checked_add(1)).context("the sequence numbers are used up")?;
            } else {
                ensure!(self.last >= TRAILER_BYTES, ALTERED);
                self.length = self.last;
            }
            (self.in_message, self.passed) = (!self.in_message, 0);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn required(key: &str, value: &str) -> Required {
        let pairs = [("hadoop.security.authentication", "kerberos"), (key, value)];
        Required::of(&pairs.map(|(key, value)| (key.into(), value.into())).into()).unwrap()
    }

    fn step(payload: &str, ciphers: usize) -> Vec<u8> {
        let (payload, ciphers) = (payload.into(), vec![vec![8, 2]; ciphers]);
        Step { payload, ciphers }.encode_length_delimited_to_vec()
    }

    /// A connection on which the library has answered a challenge with `response`.
    fn responded(required: &Required, response: &str) -> Result<Connection> {
        let mut connection = Connection::New;
        connection.send(&SASL_MAGIC, required, || None)?;
        connection.send(&step("", 0), required, || None)?;
        connection.receive(&mut step("challenge", 0), required)?;
        connection.send(&step(response, 0), required, || None)?;
        Ok(connection)
    }

    #[test]
    fn nothing_under_the_least_listed_level_is_answered() {
        for (list, user, realm, chosen, allowed) in [
            ("privacy", "id", "0", "auth-conf", true),
            ("privacy", "id", "0", "auth-int", false),
            ("privacy, integrity", "id", "0", "auth-int", true),
            ("privacy, integrity", "id", "0", "auth", false),
            ("authentication", "id", "0", "auth-conf", true),
            ("privacy", "id", ",qop=auth-conf,", "auth", false),
            ("", "7 pool nonce", "0", "auth-conf", true),
            ("", "7 pool nonce", "0", "auth-int", false),
        ] {
            let response =
                format!(r#"username="{user}",realm="{realm}",qop={chosen},charset=utf-8"#);
            let verdict = responded(&required(PROTECTION, list), &response);
            assert_eq!(verdict.is_ok(), allowed, "{list}: {response}");
        }
    }

    #[test]
    fn sasl_is_skipped_only_where_it_would_add_nothing() {
        for (key, value, port, allowed) in [
            (PROTECTION, "", 9866, true),
            (PROTECTION, "authentication,privacy", 1004, true),
            (PROTECTION, "authentication", 9866, false),
            (PROTECTION, "integrity", 1004, false),
            (ENCRYPTION, "TRUE", 1004, false),
            (ENCRYPTION, "false", 9866, true),
        ] {
            let verdict =
                Connection::New.send(&TRANSFER_VERSION, &required(key, value), || Some(port));
            assert_eq!(verdict.is_ok(), allowed, "{key} {value} {port}");
        }
    }

    #[test]
    fn the_proof_cannot_switch_off_the_count() {
        let required = required(PROTECTION, "integrity");
        for (mut proof, allowed) in [
            (step("rspauth", 0), true),
            (step("rspauth", 1), false),
            ([step("rspauth", 0), vec![0x7f; 4]].concat(), false),
        ] {
            let mut connection = responded(&required, ",qop=auth-int").unwrap();
            assert_eq!(connection.receive(&mut proof, &required).is_ok(), allowed);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn messages_pass_only_in_order_however_they_are_cut(
            numbers in prop_oneof![Just(vec![0, 1, 2, 3]), prop::collection::vec(0..3u32, 1..4)],
            size in 0..40usize,
            piece in 1..90usize,
        ) {
            let message = |number: &u32| {
                let length = size as u32 + TRAILER_BYTES;
                [&length.to_be_bytes()[..], &vec![0; size + 12], &number.to_be_bytes()].concat()
            };
            let required = required(PROTECTION, "integrity");
            let mut connection = responded(&required, ",qop=auth-int").unwrap();
            let parts = [step("rspauth", 0), numbers.iter().flat_map(message).collect()];
            let passed = parts.into_iter().all(|mut part| {
                part.chunks_mut(piece).all(|it| connection.receive(it, &required).is_ok())
            });
            prop_assert_eq!(passed, numbers.iter().copied().eq(0..numbers.len() as u32));
        }
    }
}
