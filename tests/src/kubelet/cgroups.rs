//! A node's own subtree in each cgroup hierarchy.

use std::path::{Path, PathBuf};
use std::{fs, process};

use anyhow::{Context, Result};

use crate::cgroup::{self, Janitor, MOUNTS};

/// Where the node's daemons go. In version 2, a cgroup with children has no process itself.
pub const DAEMONS: &str = "daemons";

#[derive(Debug, PartialEq, Eq)]
pub struct Subtree {
    /// The folder under [`MOUNTS`] of its hierarchy; empty where version 2 is the only one.
    pub hierarchy: String,
    pub path: PathBuf,
}

pub struct Cgroups {
    pub subtrees: Vec<Subtree>,
    _janitor: Janitor,
}

impl Cgroups {
    pub fn new(node: &str) -> Result<Self> {
        let name = format!("shunt-lab-{}-{node}", process::id());
        let memberships = fs::read_to_string("/proc/self/cgroup")?;
        let mut subtrees = plan(&memberships, &name, Path::is_dir);
        let janitor = Janitor::start(subtrees.iter().map(|subtree| &subtree.path))?;
        // Beside version 1 the kubelet needs nothing of version 2. So the node can have a root there
        // that holds this process too, and with it the sockets that tests make on the node.
        if let Some(unified) = subtrees.iter_mut().find(|it| it.hierarchy == "unified") {
            unified.path = cgroup::next_root()?;
        }
        let cgroups = Self {
            subtrees,
            _janitor: janitor,
        };
        for Subtree { path, .. } in &cgroups.subtrees {
            create(path)?;
            create(&path.join(DAEMONS))?;
        }
        Ok(cgroups)
    }
}

/// In version 1 a subtree is beneath this process's cgroup, so that its limits hold for the pods.
/// Version 2 gives no controller to the children of a cgroup that has processes.
fn plan(memberships: &str, name: &str, exists: impl Fn(&Path) -> bool) -> Vec<Subtree> {
    let is_only_v2 = memberships.lines().count() == 1;
    let subtree = |line: &str| {
        let (controllers, own) = line.split_once(':')?.1.split_once(":/")?;
        let (hierarchy, own) = match controllers {
            "" if is_only_v2 => ("", ""),
            "" => ("unified", own),
            _ => (controllers.trim_start_matches("name="), own),
        };
        let top = Path::new(MOUNTS).join(hierarchy);
        // A container sees its own cgroup as the top.
        let parent = [top.join(own), top].into_iter().find(|it| exists(it))?;
        Some(Subtree {
            hierarchy: hierarchy.into(),
            path: parent.join(name),
        })
    };
    memberships.lines().filter_map(subtree).collect()
}

fn create(path: &Path) -> Result<()> {
    fs::create_dir_all(path).with_context(|| format!("making the cgroup {}", path.display()))?;
    // A new cpuset of version 1 has no processor, and takes no process.
    if path.join("tasks").exists() && path.join("cpuset.cpus").exists() {
        for file in ["cpuset.cpus", "cpuset.mems"] {
            fs::write(path.join(file), fs::read(path.with_file_name(file))?)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn paths(memberships: &str, missing: &str) -> Vec<String> {
        let exists = |path: &Path| !path.starts_with(Path::new(MOUNTS).join(missing));
        let subtrees = plan(memberships, "lab", exists).into_iter();
        subtrees.map(|it| it.path.display().to_string()).collect()
    }

    #[test]
    fn version_1_nests_in_each_mounted_hierarchy() {
        let memberships = "4:rdma:/\n3:name=systemd:/a:b\n2:cpu,cpuacct:/job\n0::/\n";
        let expected = [
            "/sys/fs/cgroup/systemd/a:b/lab",
            "/sys/fs/cgroup/cpu,cpuacct/job/lab",
            "/sys/fs/cgroup/unified/lab",
        ];
        assert_eq!(paths(memberships, "rdma"), expected);
    }

    #[test]
    fn version_2_starts_at_the_top() {
        assert_eq!(paths("0::/user.slice\n", "none"), ["/sys/fs/cgroup/lab"]);
    }
}
