//! A sandbox with a pools file.

use serde_json::{Value, json};

use super::{ALLOW_BOB, Agent, Sandbox};

pub const POOLS_FILE: &str = "[pools]\nfile = 'pools.toml'\n";
pub const SLEEP: &str = "exec sleep 1000";

/// A config with `resources`, under which both users may run jobs.
pub fn config(resources: &str) -> String {
    format!("{ALLOW_BOB}{POOLS_FILE}[resources]\n{resources}\n")
}

pub fn pooled(resources: &str, pools: &str) -> Option<(Sandbox, Agent)> {
    let host = Sandbox::new(&config(resources))?;
    // A file with nothing in it would be refused.
    host.put("pools.toml", if pools.is_empty() { "#" } else { pools });
    let agent = host.start_agent();
    Some((host, agent))
}

impl Sandbox {
    /// Queues a script with `fields` added to its spec.
    #[track_caller]
    pub fn queue_with(&self, fields: Value, script: &str) -> String {
        let mut spec = self.spec(json!({}), script);
        let all = spec.as_object_mut().unwrap();
        all.extend(fields.as_object().unwrap().clone());
        self.queue_spec(&spec)
    }

    #[track_caller]
    pub fn reload_pools(&self, pools: &str) {
        self.put("pools.toml", pools);
        let (code, status) = self.post("reload", "", "").unwrap();
        assert_eq!(code, 200, "{status:#}");
    }

    /// `null` if there is no such pool.
    pub fn pool(&self, name: &str) -> Value {
        let all = self.get("pools");
        let mut pools = all["pools"].as_array().unwrap().iter();
        let found = pools.find(|pool| pool["name"] == name);
        found.cloned().unwrap_or_default()
    }
}

/// A schedule on which the set `later` comes into force at this second since 1970.
pub fn switch_at(second: u64) -> String {
    let zone = jiff::tz::TimeZone::get("Asia/Kolkata").unwrap();
    let from = zone.to_datetime(jiff::Timestamp::from_second(second as i64).unwrap());
    format!("time-zone = 'Asia/Kolkata'\nschedule = [{{ set = 'later', from = '{from}' }}]\n")
}
