//! Service-level authorization: whom `hadoop-policy.xml` lets use a protocol, and from where.

use std::net::{IpAddr, ToSocketAddrs};

use anyhow::{Context, Result, bail};

use super::acl;
use super::conf::SiteConfig;

const DEFAULTS: &str = "security.service.authorization.default";

#[derive(Clone)]
pub struct Policy {
    /// Who is allowed and who is blocked, each with the key that says so.
    users: [(String, String); 2],
    hosts: [(String, Vec<Hosts>); 2],
}

#[derive(Clone)]
enum Hosts {
    All,
    /// An address, and how many of its last bits may differ.
    Network(IpAddr, u32),
    Named(String),
}

impl Policy {
    /// `None` if everybody may. `protocol` is the start of its keys.
    pub fn of(site: &SiteConfig, protocol: &str) -> Result<Option<Policy>> {
        if !site.flag_or("hadoop.security.authorization", false)? {
            return Ok(None);
        }
        let key = |end: &str| {
            let own = format!("{protocol}.{end}");
            site.get(&own).map_or(format!("{DEFAULTS}.{end}"), |_| own)
        };
        let users = |end, default| (key(end), site.acl_or(&key(end), default));
        let hosts = |end, default| {
            let (key, source) = (key(end), site.get_or(&key(end), "").source);
            let parse = |it: &String| {
                Hosts::parse(it).with_context(|| format!("{source}: {key} holds {it:?}"))
            };
            let hosts: Result<_> = site.list_or(&key, default).iter().map(parse).collect();
            anyhow::Ok((key, hosts?))
        };
        let policy = Policy {
            users: [users("acl", "*"), users("acl.blocked", "")],
            hosts: [hosts("hosts", "*")?, hosts("hosts.blocked", "")?],
        };
        let is_open = acl::is_open(&policy.users[0].1)
            && policy.users[1].1.trim().is_empty()
            && matches!(policy.hosts[0].1[..], [Hosts::All])
            && policy.hosts[1].1.is_empty();
        Ok((!is_open).then_some(policy))
    }

    /// This may wait for a directory service, or for DNS. A caller whom a list may or may not hold
    /// is refused.
    pub fn admit(&self, user: &str, address: IpAddr) -> Result<()> {
        let require = |caller: &str, key: &str, listed: Result<bool>, due: bool| {
            let refusal = format!("{caller} is not authorized for this protocol: see {key}");
            match listed {
                Ok(listed) if listed == due => Ok(()),
                Ok(_) => bail!(refusal),
                Err(error) => bail!("{refusal}, which cannot be checked because {error:#}"),
            }
        };
        for ((key, list), due) in self.users.iter().zip([true, false]) {
            require(
                &format!("User {user}"),
                key,
                acl::includes_account(list, user),
                due,
            )?;
        }
        let address = address.to_canonical();
        for ((key, list), due) in self.hosts.iter().zip([true, false]) {
            require(
                &format!("Host {address}"),
                key,
                includes(list, address),
                due,
            )?;
        }
        Ok(())
    }
}

/// Fails if the answer hangs on a name that cannot be resolved.
fn includes(list: &[Hosts], address: IpAddr) -> Result<bool> {
    let mut otherwise = Ok(false);
    for hosts in list {
        match hosts.include(address) {
            Ok(true) => return Ok(true),
            Ok(false) => {}
            failure => otherwise = failure,
        }
    }
    otherwise
}

impl Hosts {
    fn parse(text: &str) -> Result<Hosts> {
        let Some((address, length)) = text.split_once('/') else {
            return Ok(match text.parse() {
                Ok(address) => Hosts::Network(address, 0),
                Err(_) if text == "*" => Hosts::All,
                Err(_) => Hosts::Named(text.into()),
            });
        };
        let network = || {
            let address: IpAddr = address.parse().ok()?;
            let width: u32 = if address.is_ipv4() { 32 } else { 128 };
            Some(Hosts::Network(
                address,
                width.checked_sub(length.parse().ok()?)?,
            ))
        };
        network().context("write a network as 10.1.0.0/16")
    }

    fn include(&self, address: IpAddr) -> Result<bool> {
        let bits = |address| match address {
            IpAddr::V4(address) => address.to_bits().into(),
            IpAddr::V6(address) => address.to_bits(),
        };
        Ok(match self {
            Hosts::All => true,
            &Hosts::Network(network, free) => {
                let differing: u128 = bits(network) ^ bits(address);
                network.is_ipv4() == address.is_ipv4() && differing.unbounded_shr(free) == 0
            }
            Hosts::Named(name) => {
                let found = (&**name, 0).to_socket_addrs();
                let mut found =
                    found.with_context(|| format!("this host cannot resolve {name}"))?;
                found.any(|it| it.ip().to_canonical() == address)
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn admits(pairs: &[(&str, &str)], user: &str, address: &str) -> bool {
        let site = [&[("hadoop.security.authorization", "true")], pairs].concat();
        let policy = Policy::of(&SiteConfig::of(&site), "p").unwrap();
        policy.is_none_or(|it| it.admit(user, address.parse().unwrap()).is_ok())
    }

    #[test]
    fn a_block_beats_an_allowance_and_a_protocols_key_the_default() {
        let default = &*format!("{DEFAULTS}.acl");
        for (pairs, allowed) in [
            (&[][..], true),
            (&[("p.acl", "bob")], false),
            (&[("p.acl", "bob root")], true),
            (&[("p.acl", "root"), ("p.acl.blocked", " root")], false),
            (&[(default, "bob")], false),
            (&[(default, "bob"), ("p.acl", "*")], true),
            (
                &[("p.acl", "bob"), ("hadoop.security.authorization", "false")],
                true,
            ),
        ] {
            assert_eq!(admits(pairs, "root", "10.0.0.1"), allowed, "{pairs:?}");
        }
    }

    #[test]
    fn a_look_up_that_fails_lets_nobody_in() {
        // The resolver refuses a name with an empty label, and asks no server.
        for (key, list, user, allowed) in [
            ("p.acl.blocked", " root", "nobody", true),
            ("p.acl.blocked", "bob", "no-such-user", true),
            ("p.acl.blocked", " root", "no-such-user", false),
            ("p.acl.blocked", " no-such-group", "nobody", false),
            ("p.acl.blocked", " no-such-group,root", "nobody", false),
            ("p.acl", " no-such-group", "root", false),
            ("p.acl", " no-such-group,root", "root", true),
            ("p.hosts.blocked", "no..host", "root", false),
            ("p.hosts.blocked", "no..host,10.9.9.9", "root", false),
            ("p.hosts", "no..host", "root", false),
            ("p.hosts", "no..host,10.0.0.1", "root", true),
        ] {
            assert_eq!(
                admits(&[(key, list)], user, "10.0.0.1"),
                allowed,
                "{key} {list} {user}"
            );
        }
    }

    #[test]
    fn hosts_are_addresses_networks_or_names() {
        for (list, address, listed) in [
            ("10.1.0.0/16, 10.9.9.9", "10.1.255.3", true),
            ("10.1.0.0/16, 10.9.9.9", "::ffff:10.9.9.9", true),
            ("10.1.0.0/16, 10.9.9.9", "10.2.0.0", false),
            ("0.0.0.0/0", "::1", false),
            ("::/0", "fe80::1", true),
            ("localhost", "127.0.0.1", true),
            ("localhost", "10.0.0.1", false),
        ] {
            assert_eq!(
                admits(&[("p.hosts", list)], "ann", address),
                listed,
                "{list} {address}"
            );
            assert_eq!(
                admits(&[("p.hosts.blocked", list)], "ann", address),
                !listed
            );
        }
        assert!(Hosts::parse("10.0.0.0/33").is_err());
    }
}
