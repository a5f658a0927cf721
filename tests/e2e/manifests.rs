//! `--manifests`: Services from files instead of an API server.

use anyhow::{Result, ensure};
use shunt_lab::cases::{Clients, Dial, check_all, pod_server};
use shunt_lab::{Agent, Exposure, Family, Lab, Network, Protocol, Proxy, Source, ask, eventually};

#[test]
fn a_file_from_kubectl_is_served_and_reloaded_and_may_break() -> Result<()> {
    const FILE: &str = "/run/lab/cluster.yaml";
    Lab::run(Network::Routed, Source::ApiServer, |lab| {
        let (clients, node) = (Clients::new(lab)?, &lab.nodes[0]);
        let (first, second) = (pod_server(lab, 0, "first")?, pod_server(lab, 1, "second")?);
        let service = lab.service("web");
        let export_with = |server| {
            lab.apply([&service.backed_by(&[server])])?;
            let export = "get svc,endpointslices -A -o yaml";
            lab.replace_file(FILE, &lab.control_plane()?.kubectl(export)?)
        };

        export_with(&first)?;
        let mut command = Proxy::Shunt.command(node)?;
        command.args(["--manifests", FILE]);
        let agent = Agent::spawn(node, Proxy::Shunt, &mut command)?.ready()?;
        clients.expect_everywhere(&service, &first)?;

        export_with(&second)?;
        clients.wait_for(&service, &second)?;

        let earlier = agent.process.log()?.len();
        lab.replace_file(FILE, "apiVersion: v1\nkind: Service\nmetadata: name: web\n")?;
        eventually("the log names the broken file and line", || {
            let log = agent.process.log()?.split_off(earlier);
            let located = log.contains("line 3") || log.contains("cluster.yaml:3");
            ensure!(log.contains("cluster.yaml") && located, "it says {log:?}");
            Ok(())
        })?;
        clients.expect_everywhere(&service, &second)?;
        ensure!(agent.health()? == 200, "a broken file fails /healthz");

        export_with(&first)?;
        clients.wait_for(&service, &first)
    })
}

#[test]
fn files_come_and_go_in_a_folder_and_may_leave_defaults_out() -> Result<()> {
    Lab::run(Network::Routed, Source::Manifests, |lab| {
        let (clients, node) = (Clients::new(lab)?, &lab.nodes[0]);
        let server = pod_server(lab, 1, "backend")?;
        let _agent = lab.start_proxy(node, Proxy::Shunt)?;

        let generated = lab.service("generated").backed_by(&[&server]);
        lab.apply([&generated])?;
        clients.wait_for(&generated, &server)?;

        let brief = lab.service("brief");
        let (cluster_ip, backend) = (brief.cluster_ip.v4, server.host.address.v4);
        let documents = format!(
            "apiVersion: v1
kind: Service
metadata: {{name: brief}}
spec:
  clusterIP: {cluster_ip}
  ports: [{{port: 80}}]
---
apiVersion: discovery.k8s.io/v1
kind: EndpointSlice
metadata:
  name: brief
  labels: {{kubernetes.io/service-name: brief}}
addressType: IPv4
ports: [{{port: 8080}}]
endpoints: [{{addresses: [{backend}]}}]
"
        );
        lab.replace_file(&format!("{}/brief.yaml", Lab::MANIFESTS), &documents)?;
        let frontend = brief.frontend(Exposure::ClusterIp, Family::V4, node);
        let ask_brief = || ask(&clients.pod, Protocol::Tcp, frontend);
        let answer = eventually("the hand-written Service answers", ask_brief)?;
        ensure!(answer.backend == server.name, "reached {answer:?}");

        lab.delete(&generated)?;
        eventually("the deleted file's NodePorts are closed", || {
            check_all(Dial::to(Exposure::NodePort), |&dial| {
                clients.expect_refusal(dial, &generated)
            })
        })?;
        ask_brief().map(drop)
    })
}
