//! What the agent says on a kernel that lacks a module. This test gets a machine to itself, since it
//! stops the kernel from loading any.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use shunt_lab::{Host, paths};

const LOADER: &str = "/proc/sys/kernel/modprobe";

#[test]
fn each_missing_one_gets_one_message_whose_remedy_works() -> Result<()> {
    for module in ["veth", "sch_ingress", "cls_bpf"] {
        let is_loaded = Path::new("/sys/module").join(module).exists();
        ensure!(!is_loaded, "{module} is loaded already");
    }
    let modprobe = fs::read_to_string(LOADER)?.trim().to_owned();
    ensure!(
        modprobe.starts_with("/dev/.vm/"),
        "this is not the machine of `cargo xtask test --kernel`"
    );
    fs::write(LOADER, "/bin/false")?;
    let expect_once = |log: &[String], level: &str, module: &str, option: &str| {
        let lines: Vec<_> = log.iter().filter(|line| line.contains(option)).collect();
        let says_all =
            |line: &str| line.contains(level) && line.contains(&format!("`modprobe {module}`"));
        ensure!(lines.len() == 1 && says_all(lines[0]), "{log:#?}");
        let loaded = Command::new(&modprobe).arg(module).status()?;
        ensure!(loaded.success(), "modprobe {module}: {loaded}");
        Ok(())
    };

    let (log, code) = start_agent()?;
    ensure!(code == Some(1), "{log:#?}");
    expect_once(&log, "ERROR", "sch_ingress", "CONFIG_NET_SCH_INGRESS")?;

    let (log, code) = start_agent()?;
    ensure!(code == Some(1), "{log:#?}");
    expect_once(&log, "ERROR", "cls_bpf", "CONFIG_NET_CLS_BPF")?;

    // Without veth only `shunt0` is missing, so that lack alone does not end the agent.
    let (log, code) = start_agent()?;
    ensure!(code.is_none(), "{log:#?}");
    expect_once(&log, "WARN", "veth", "CONFIG_VETH")?;

    let (log, code) = start_agent()?;
    let complains = log.iter().any(|line| line.contains("modprobe"));
    ensure!(code.is_none() && !complains, "{log:#?}");
    Ok(())
}

/// Runs an agent on an empty node, since a lab needs veth itself. Returns its log, and its exit code
/// unless it got as far as serving.
fn start_agent() -> Result<(Vec<String>, Option<i32>)> {
    let manifests = tempfile::tempdir()?;
    let script = r#"mount -t bpf bpf /sys/fs/bpf && ip link set lo up && exec "$@""#;
    let mut agent = Host::command("unshare")
        .args(["--net", "--mount", "sh", "-c", script, "-"])
        .arg(paths::shunt_binary()?)
        .args(["--classic-tc", "--hostname-override=node"])
        .args(["--conntrack-max-per-core=0", "--oom-score-adj=0"])
        .arg("--manifests")
        .arg(manifests.path())
        .stderr(Stdio::piped())
        .spawn()?;
    let mut log = Vec::new();
    for line in BufReader::new(agent.stderr.take().context("no log")?).lines() {
        let line = line?;
        if line.contains(": serving ") || line.contains("trying again") {
            agent.kill()?;
        }
        log.push(line);
    }
    Ok((log, agent.wait()?.code()))
}
