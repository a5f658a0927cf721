//! firewalld and ufw as two releases of Debian have them, unpacked so that neither starts.

use std::path::Path;

use anyhow::Result;
use shunt_lab::paths;
use xshell::{Shell, cmd};

use super::apt::Apt;
use super::{cache, link};

const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";

pub fn install(sh: &Shell, apt: &Apt) -> Result<()> {
    apt.provide(&[("dbus-daemon", "dbus-daemon")])?;
    for (file, package) in [
        ("/usr/lib/python3/dist-packages/dbus", "python3-dbus"),
        ("/usr/lib/python3/dist-packages/gi", "python3-gi"),
        (
            "/usr/lib/python3/dist-packages/nftables",
            "python3-nftables",
        ),
        (KEYRING, "debian-archive-keyring"),
    ] {
        if !Path::new(file).exists() {
            apt.update(package)?;
            apt.install(package)?;
        }
    }
    for suite in ["bookworm", "trixie"] {
        let name = format!("firewalls-{suite}");
        let folder = cache()?.join(&name);
        if !folder.exists() {
            unpack(sh, suite, &folder)?;
        }
        link(&folder, &paths::tools().join(name))?;
    }
    Ok(())
}

/// apt gets a list of sources and a state of its own, so the machine's stay as they are.
fn unpack(sh: &Shell, suite: &str, folder: &Path) -> Result<()> {
    let (state, draft) = (
        sh.create_temp_dir()?,
        folder.with_added_extension("partial"),
    );
    let _inside = sh.push_dir(state.path());
    let source = format!("deb [signed-by={KEYRING}] http://deb.debian.org/debian {suite} main\n");
    sh.write_file("sources.list", source)?;
    sh.create_dir("lists/partial")?;
    let options = [
        ("Etc::SourceList", "sources.list"),
        ("Etc::SourceParts", "none"),
        ("State::Lists", "lists"),
        ("Cache", "lists"),
    ];
    let options =
        options.map(|(name, file)| format!("-oDir::{name}={}", state.path().join(file).display()));
    let apt = || cmd!(sh, "apt-get -qq").args(&options).quiet();
    apt().arg("update").run()?;
    apt()
        .args(["download", "firewalld", "python3-firewall", "ufw"])
        .run()?;
    sh.remove_path(&draft)?;
    sh.create_dir(&draft)?;
    for archive in sh.read_dir(".")? {
        if archive.extension().is_some_and(|it| it == "deb") {
            cmd!(sh, "dpkg-deb --extract {archive} {draft}")
                .quiet()
                .run()?;
        }
    }
    Ok(std::fs::rename(draft, folder)?)
}
