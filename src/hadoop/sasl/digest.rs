//! The server's side of SASL DIGEST-MD5 (RFC 2831).
//!
//! Hadoop's user name is a token's identifier and the password its HMAC, both in base64.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use base64::prelude::*;
use md5::{Digest, Md5};
use subtle::ConstantTimeEq;

use super::digest_layer::{CIPHER, DigestLayer, TO_CLIENT, TO_SERVER};
use super::{Layer, Protection};

pub const MECHANISM: &str = "DIGEST-MD5";
/// Both the realm and the server's name. The protocol's name is empty.
pub const SERVER_ID: &str = "default";
const DIGEST_URI: &str = "/default";

/// One exchange. A nonce is never used twice, so a recorded response is worthless.
pub struct Challenge {
    nonce: String,
    levels: Vec<Protection>,
}

/// The RFC's name for a level.
pub fn qop(level: Protection) -> &'static str {
    ["auth", "auth-int", "auth-conf"][level as usize]
}

/// The client's answer to a [`Challenge`].
pub struct Response {
    directives: HashMap<String, String>,
}

impl Challenge {
    pub fn new(levels: &[Protection]) -> Result<Challenge> {
        let mut random = [0; 30];
        rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
        Ok(Challenge {
            nonce: BASE64_STANDARD.encode(random),
            levels: levels.into(),
        })
    }

    pub fn text(&self) -> String {
        let (nonce, qops) = (
            &self.nonce,
            Vec::from_iter(self.levels.iter().copied().map(qop)).join(","),
        );
        format!(
            r#"realm="{SERVER_ID}",nonce="{nonce}",qop="{qops}",cipher="{CIPHER}",charset=utf-8,algorithm=md5-sess"#
        )
    }

    /// Checks that the client knows `password`. Gives the server's own proof of it, and the
    /// protection that the client chose.
    pub fn verify(
        self,
        response: &Response,
        password: &[u8],
    ) -> Result<(String, Option<Box<dyn Layer>>)> {
        let demanded = [
            ("nonce", &*self.nonce),
            ("nc", "00000001"),
            ("digest-uri", DIGEST_URI),
        ];
        for (name, value) in demanded {
            ensure!(response.get(name)? == value, "its {name} is not {value}");
        }
        let level = self.levels.iter().find(|&&it| qop(it) == response.qop());
        let level = *level.with_context(|| {
            format!(
                "it asks for other protection than this node's hadoop.rpc.protection, {}",
                Protection::list(&self.levels)
            )
        })?;
        let encrypt = level == Protection::Privacy;
        ensure!(
            !encrypt || response.get("cipher")? == CIPHER,
            "its cipher is not {CIPHER}"
        );
        let secret = response.secret(&BASE64_STANDARD.encode(password))?;
        let expected = response.digest(secret, "AUTHENTICATE")?;
        let matches = expected
            .as_bytes()
            .ct_eq(response.get("response")?.as_bytes());
        ensure!(bool::from(matches), "its password is wrong");
        let layer = || Box::new(DigestLayer::new(&secret, [TO_CLIENT, TO_SERVER], encrypt)) as _;
        let proof = format!("rspauth={}", response.digest(secret, "")?);
        Ok((proof, (level != Protection::Authentication).then(layer)))
    }
}

impl Response {
    /// Reads `name=value` and `name="value"` pairs, separated by commas.
    pub fn parse(bytes: &[u8]) -> Result<Response> {
        let mut directives = HashMap::new();
        let mut rest = str::from_utf8(bytes).context("it is not UTF-8")?;
        loop {
            rest = rest.trim_start_matches([',', ' ', '\t', '\r', '\n']);
            if rest.is_empty() {
                return Ok(Response { directives });
            }
            let (name, after) = rest.split_once('=').context("a directive has no value")?;
            let value;
            (value, rest) = match after.trim_start().strip_prefix('"') {
                Some(quoted) => unquote(quoted)?,
                None => {
                    let (bare, rest) = after.split_once(',').unwrap_or((after, ""));
                    (bare.trim().to_owned(), rest)
                }
            };
            let repeated = directives.insert(name.trim().to_ascii_lowercase(), value);
            ensure!(repeated.is_none(), "it repeats a directive");
        }
    }

    /// The identifier of the token that the client claims to hold.
    pub fn identifier(&self) -> Result<Vec<u8>> {
        let user = self.get("username")?;
        BASE64_STANDARD
            .decode(user)
            .context("its user name is not base64")
    }

    fn get(&self, name: &str) -> Result<&str> {
        let value = self.directives.get(name);
        value
            .map(String::as_str)
            .with_context(|| format!("it has no {name}"))
    }

    fn qop(&self) -> &str {
        self.get("qop").unwrap_or("auth")
    }

    /// The RFC's H(A1), from which the proofs and the keys follow.
    fn secret(&self, password: &str) -> Result<[u8; 16]> {
        let (nonce, cnonce) = (self.get("nonce")?, self.get("cnonce")?);
        let realm = self.get("realm").unwrap_or("");
        let secret = Md5::digest(format!("{}:{realm}:{password}", self.get("username")?));
        let mut a1 = Md5::new_with_prefix(secret).chain_update(format!(":{nonce}:{cnonce}"));
        if let Ok(authzid) = self.get("authzid") {
            a1.update(format!(":{authzid}"));
        }
        Ok(a1.finalize().0)
    }

    fn digest(&self, secret: [u8; 16], method: &str) -> Result<String> {
        let (nonce, cnonce, qop) = (self.get("nonce")?, self.get("cnonce")?, self.qop());
        let hex = |digest| format!("{:032x}", u128::from_be_bytes(digest));
        let mut a2 = format!("{method}:{}", self.get("digest-uri")?);
        if qop != "auth" {
            a2 += &format!(":{}", hex([0; 16]));
        }
        let (a1, a2) = (hex(secret), hex(Md5::digest(a2).0));
        let whole = format!("{a1}:{nonce}:{}:{cnonce}:{qop}:{a2}", self.get("nc")?);
        Ok(hex(Md5::digest(whole).0))
    }
}

/// The text up to the closing quote, and what follows that.
fn unquote(text: &str) -> Result<(String, &str)> {
    let mut value = String::new();
    let mut characters = text.chars();
    loop {
        match characters.next().context("a quote is not closed")? {
            '"' => return Ok((value, characters.as_str())),
            '\\' => value.extend(characters.next()),
            other => value.push(other),
        }
    }
}

/// What a client that holds the token answers to the text of a challenge, and its side of the protection.
#[cfg(any(test, fuzzing))]
pub fn answer(
    challenge: &[u8],
    identifier: &[u8],
    password: &[u8],
    level: Protection,
) -> (String, Box<dyn Layer>) {
    let text = format!(
        r#"username="{}",realm="default",nonce="{}",nc=00000001,cnonce="c",digest-uri="/default",qop={},cipher=3des"#,
        BASE64_STANDARD.encode(identifier),
        Response::parse(challenge).unwrap().get("nonce").unwrap(),
        qop(level),
    );
    let response = Response::parse(text.as_bytes()).unwrap();
    let secret = response.secret(&BASE64_STANDARD.encode(password)).unwrap();
    let digest = response.digest(secret, "AUTHENTICATE").unwrap();
    let layer = DigestLayer::new(
        &secret,
        [TO_SERVER, TO_CLIENT],
        level == Protection::Privacy,
    );
    (format!("{text},response={digest}"), Box::new(layer))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn digests_match_the_example_in_the_rfc() {
        let response = Response::parse(
            br#"charset=utf-8,username="chris",realm="elwood.innosoft.com",nonce="OA6MG9tEQGm2hh",
            nc=00000001,cnonce="OA6MHXh6VqTrRk",digest-uri="imap/elwood.innosoft.com",qop=auth"#,
        )
        .unwrap();
        let digest = |method| {
            response
                .digest(response.secret("secret").unwrap(), method)
                .unwrap()
        };
        assert_eq!(digest("AUTHENTICATE"), "d388dad90d4bbd760a152321f2143af7");
        assert_eq!(digest(""), "ea40f60335c427b5527b84dbabcdfffd");
    }

    #[test]
    fn a_recorded_response_fails_the_next_challenge() {
        let first = Challenge::new(&Protection::ALL).unwrap();
        let (recorded, _) = answer(
            first.text().as_bytes(),
            b"id",
            b"secret",
            Protection::Privacy,
        );
        let response = Response::parse(recorded.as_bytes()).unwrap();
        assert!(first.verify(&response, b"secret").is_ok());
        let error = Challenge::new(&Protection::ALL)
            .unwrap()
            .verify(&response, b"secret")
            .err()
            .unwrap();
        assert!(error.to_string().contains("nonce"));
    }

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn quoted_values_come_back(value in r#"[a-z",=\\ é]{0,20}"#) {
            let quoted = value.replace('\\', r"\\").replace('"', r#"\""#);
            let response = Response::parse(format!(r#"a="{quoted}", B=2"#).as_bytes()).unwrap();
            prop_assert_eq!(response.get("a").unwrap(), value);
            prop_assert_eq!(response.get("b").unwrap(), "2");
        }

        #[test]
        fn noise_never_authenticates(text in r#"(nonce|nc|response|[",=\\ é0]){0,30}"#) {
            let verdict = Response::parse(text.as_bytes())
                .and_then(|response| Challenge::new(&Protection::ALL)?.verify(&response, b""));
            prop_assert!(verdict.is_err());
        }
    }
}
