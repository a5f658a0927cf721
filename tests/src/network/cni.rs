//! Calling the reference CNI plugins as a container runtime does.

use anyhow::{Context, Result, ensure};
use ipnet::IpNet;
use serde_json::{Value, json};

use super::{UPLINK, link};
use crate::{Family, Host, Node, paths};

/// Runs the plugin that `config` names for `pod`, and returns its result.
pub fn add(node: &Node, pod: &Host, mut config: Value) -> Result<Value> {
    config["cniVersion"] = "0.3.1".into();
    let folder = paths::cni_plugins().context("no CNI plugins (see `cargo xtask setup`)")?;
    let plugin = config["type"].as_str().context("no plugin is named")?;
    let mut command = Host::command(folder.join(plugin));
    command
        .env("CNI_COMMAND", "ADD")
        .env("CNI_CONTAINERID", &pod.name)
        .env("CNI_NETNS", format!("/run/netns/{}", pod.name))
        .env("CNI_IFNAME", UPLINK)
        .env("CNI_PATH", folder);
    let output = node.host.output(&mut command, &config.to_string())?;
    let result = String::from_utf8(output.stdout)?;
    ensure!(output.status.success(), "{plugin} failed: {result}");
    Ok(serde_json::from_str(&result)?)
}

/// Hands out the address that the lab chose, as `host-local` would from the node's range.
pub fn ipam(node: &Node, pod: &Host, routes: &[IpNet]) -> Value {
    let addresses = Family::ALL.map(|family| {
        let length = node.pod_cidr[family].prefix_len();
        let address = format!("{}/{length}", pod.address[family]);
        json!({"address": address, "gateway": node.gateway()[family]})
    });
    let routes = routes.iter().map(|to| json!({"dst": to.to_string()}));
    json!({"type": "static", "addresses": addresses, "routes": routes.collect::<Value>()})
}

/// Waits for the veth in a plugin's `result` to be usable, and returns its name on the node.
pub fn usable_veth(node: &Node, pod: &Host, result: &Value) -> Result<String> {
    let interfaces = result["interfaces"].as_array().into_iter().flatten();
    let mut names = interfaces.filter_map(|interface| interface["name"].as_str());
    let device = names.find(|name| name.starts_with("veth"));
    let device = device.with_context(|| format!("no veth in {result}"))?;
    link::wait_until_usable(&node.host, device)?;
    link::wait_until_usable(pod, UPLINK)?;
    Ok(device.to_owned())
}
