//! The directories below which a node keeps applications' files.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::conf::SiteConfig;

/// `yarn.nodemanager.local-dirs` and `log-dirs`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Roots {
    pub local: Vec<PathBuf>,
    pub logs: Vec<PathBuf>,
}

impl Roots {
    pub fn of(site: &SiteConfig) -> Result<Roots> {
        let list = |key: &str, default| -> Result<Vec<PathBuf>> {
            let source = site.get_or(key, default).source;
            let paths = site.list_or(key, default).into_iter().map(|text| {
                let path = Path::new(text.trim_prefix("file:"));
                ensure!(
                    path.is_absolute() && !text.contains("${"),
                    "{source}: {key} holds {text:?}; write an absolute path, with every ${{variable}} set"
                );
                Ok(path.components().collect())
            });
            let paths = paths.collect::<Result<Vec<_>>>()?;
            ensure!(
                !paths.is_empty(),
                "{source}: {key} is empty; name a directory"
            );
            Ok(paths)
        };
        Ok(Roots {
            local: list(
                "yarn.nodemanager.local-dirs",
                "${hadoop.tmp.dir}/nm-local-dir",
            )?,
            logs: list("yarn.nodemanager.log-dirs", "${yarn.log.dir}/userlogs")?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn roots_are_absolute_paths_or_file_urls() {
        let roots = |value| Roots::of(&SiteConfig::of(&[("yarn.nodemanager.local-dirs", value)]));
        assert_eq!(
            roots("file:///a/,\n /b").unwrap().local,
            [Path::new("/a"), Path::new("/b")]
        );
        for bad in ["relative", "/data/${unset}", " "] {
            assert!(
                roots(bad)
                    .unwrap_err()
                    .to_string()
                    .starts_with("yarn-site.xml:1")
            );
        }
    }
}
