//! Hadoop's access lists: `users groups`, each separated by commas, or `*` for everybody.

use std::ffi::CString;

use anyhow::{Context, Result};
use nix::unistd::{Group, User, getgrouplist};

pub fn halves(acl: &str) -> [impl Iterator<Item = &str>; 2] {
    let (users, groups) = acl.split_once(' ').unwrap_or((acl, ""));
    [users, groups].map(|half| half.split(',').map(str::trim).filter(|it| !it.is_empty()))
}

pub fn is_open(acl: &str) -> bool {
    acl.trim() == "*" || halves(acl).into_iter().any(|half| half.eq(["*"]))
}

pub fn allows(acl: &str, user: &str, is_member: impl FnMut(&str) -> bool) -> bool {
    let [mut users, mut groups] = halves(acl);
    is_open(acl) || users.any(|name| name == user) || groups.any(is_member)
}

/// The same, with this host's groups. It fails if the answer hangs on a look-up that did. A
/// directory service can be slow.
pub fn includes_account(acl: &str, user: &str) -> Result<bool> {
    let mut otherwise = Ok(false);
    let is_included = allows(acl, user, |group| {
        is_member(user, group).unwrap_or_else(|error| {
            otherwise = Err(error);
            false
        })
    });
    if is_included { Ok(true) } else { otherwise }
}

/// A name that is not found is a failure too: a directory service that is down gives that answer.
fn is_member(user: &str, group: &str) -> Result<bool> {
    let unknown = |kind, name| format!("this host cannot look up the {kind} {name}");
    let account = User::from_name(user).ok().flatten();
    let account = account.with_context(|| unknown("user", user))?;
    let found = Group::from_name(group).ok().flatten();
    let Group { gid, mem, .. } = found.with_context(|| unknown("group", group))?;
    // `getgrouplist` passes over a source that does not answer, so the group's own word counts too.
    if mem.contains(&account.name) {
        return Ok(true);
    }
    let groups = getgrouplist(&CString::new(user)?, account.gid);
    Ok(groups
        .with_context(|| unknown("groups of", user))?
        .contains(&gid))
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_leading_space_makes_the_names_groups() {
        let allows = |acl| super::allows(acl, "ann", |group| group == "ops");
        for acl in ["*", " * ", "bob *", "bob,ann", "bob dev, ops", " ops"] {
            assert!(allows(acl), "{acl:?}");
        }
        for acl in ["", " ", "ops", " ann", "anna", "*,bob"] {
            assert!(!allows(acl), "{acl:?}");
        }
    }
}
