//! Keystores as keytool and OpenSSL write them, and curl.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use super::Launch;
use super::hadoop::{Cluster, write_site};

pub const PASSWORD: &str = "hush-store";
/// Defines `key FILE OPTION...`, which makes a keystore for localhost, and `FILE.pem`.
pub const KEYTOOL: &str = "
    tool() { $JAVA_HOME/bin/keytool -J-XX:TieredStopAtLevel=1 -storepass hush-store -alias node -noprompt \"$@\"; }
    key() { tool -genkeypair -dname CN=localhost -ext san=dns:localhost -keystore \"$@\"; tool -exportcert -rfc -file $1.pem -keystore $1; }
";

impl Cluster {
    /// Writes `ssl-server.xml`, for root alone to read. `keystore` is in `shared`, and `more` is
    /// under `ssl.server.`.
    pub fn serve_tls(&self, keystore: &str, more: &[(&str, &str)]) {
        let location = self.path("shared").join(keystore);
        let mut all = vec![
            ("keystore.location", location.to_str().unwrap()),
            ("keystore.password", PASSWORD),
            ("stores.reload.interval", "1"),
        ];
        all.retain(|(name, _)| more.iter().all(|(other, _)| name != other));
        all.extend(more);
        self.write_ssl("server", &all, 0o600);
    }

    /// Gives the daemons a key, `shared/node.jks`, and has Hadoop's clients trust it.
    pub fn secure_with_tls(&self) {
        self.shell(&format!(
            "{KEYTOOL} key node.jks -keyalg RSA -storetype jks -keypass hush-store; chmod 600 node.jks
            tool -importcert -file node.jks.pem -keystore trust.jks -storetype jks; chmod 644 trust.jks"
        ));
        self.serve_tls("node.jks", &[("stores.reload.interval", "10000")]);
        let trust = self.path("shared/trust.jks");
        self.write_ssl(
            "client",
            &[("truststore.location", trust.to_str().unwrap())],
            0o644,
        );
    }

    fn write_ssl(&self, side: &str, properties: &[(&str, &str)], mode: u32) {
        let names = Vec::from_iter(
            properties
                .iter()
                .map(|(name, _)| format!("ssl.{side}.{name}")),
        );
        let pairs = names
            .iter()
            .zip(properties)
            .map(|(name, (_, value))| (&**name, *value));
        let path = self.path(&format!("conf/ssl-{side}.xml"));
        write_site(&path, &Vec::from_iter(pairs));
        fs::set_permissions(path, Permissions::from_mode(mode)).unwrap();
    }

    /// Runs curl in `shared`, with `user`'s Kerberos key if any. Gives the heads, the body and any error.
    pub fn curl(&self, user: Option<&str>, arguments: &[&str]) -> String {
        let mut curl = Command::new("curl");
        curl.args(["--silent", "--show-error", "--include", "--noproxy", "*"]);
        if let Some(user) = user {
            self.realm().log_in(&mut curl, user);
            curl.env("KRB5CCNAME", "MEMORY:")
                .args(["--negotiate", "--user", ":"]);
        }
        let finished = curl
            .args(arguments)
            .current_dir(self.path("shared"))
            .finish();
        finished.stdout + &finished.stderr
    }
}
