//! What each host has, and where hosts differ or fall short.

use std::collections::BTreeMap;
use std::thread;

use anyhow::Result;
use oxccl::{Communicator, internal};
use rustix::process::{Resource, getrlimit};
use serde::{Deserialize, Serialize};

use crate::counted;

/// A rank may link to every other, and needs some more for itself and the application.
const SPARE_DESCRIPTORS: u64 = 128;

/// What a fabric's driver pins for its queues and oxccl's scratch memory, with room to spare.
const LOCKED_FOR_A_FABRIC: u64 = 64 << 20;

/// Settings that are expected to differ between hosts.
const LOCAL_SETTINGS: [&str; 3] = ["OXCCL_HOST_ID", "OXCCL_IFACE", "OXCCL_TRACE"];

#[derive(Serialize, Deserialize)]
pub struct Facts {
    pub name: String,
    pub ranks: Vec<usize>,
    /// For each topic: its name, the text to show, and the part of that on which all hosts should agree.
    topics: Vec<(String, String, Option<String>)>,
    warnings: Vec<String>,
}

impl Facts {
    pub fn of_this_host(comm: &Communicator, ranks: Vec<usize>) -> Self {
        let system = rustix::system::uname();
        let name = system.nodename().to_string_lossy().into_owned();
        let mut facts = Self { name, ranks, topics: Vec::new(), warnings: Vec::new() };
        facts.add_common("version", crate::info::version());
        facts.add_common("kernel", system.release().to_string_lossy().into_owned());
        let backends = internal::backends(comm.settings());
        facts.add_common(
            "processor",
            backends.into_iter().find(|each| each.name == "cpu").map(|cpu| cpu.detail).unwrap_or_default(),
        );
        let cpus = thread::available_parallelism().map_or(1, usize::from);
        facts.add("CPUs", format!("{cpus} for rank {}", comm.rank()), None);
        facts.add("transport", comm.transport().unwrap_or("shared memory").into(), None);
        facts.add("interfaces", list(internal::interfaces()), None);
        facts.add_common("libfabric", list(internal::fabric_providers()));
        for backend in oxccl::device_backends() {
            let names = |devices: Vec<_>| {
                devices
                    .iter()
                    .map(|device: &std::sync::Arc<dyn oxccl::backend::Device>| device.name().into())
                    .collect()
            };
            facts.add_common(backend, list(oxccl::devices(backend).map(names)));
        }
        facts.add_limits(comm);
        let settings = comm.settings().describe().into_iter().zip(oxccl::Settings::default().describe());
        let changed: Vec<_> = settings.filter(|(own, default)| own != default).map(|(own, _)| own).collect();
        let show = |all: bool| {
            let shown = changed.iter().filter(|setting| all || !LOCAL_SETTINGS.contains(&setting.name));
            list(Ok(shown.map(|setting| format!("{}={}", setting.name, setting.value)).collect()))
        };
        facts.add("settings", show(true), Some(show(false)));
        facts
    }

    fn add(&mut self, topic: &str, shown: String, common: Option<String>) {
        self.topics.push((topic.into(), shown, common));
    }

    fn add_common(&mut self, topic: &str, shown: String) {
        self.add(topic, shown.clone(), Some(shown));
    }

    fn add_limits(&mut self, comm: &Communicator) {
        let [files, locked] =
            [Resource::Nofile, Resource::Memlock].map(|resource| getrlimit(resource).current);
        let show = |limit: Option<u64>, unit: u64| {
            limit.map_or("unlimited".into(), |limit| (limit / unit).to_string())
        };
        self.add_common("limits", format!("ulimit -n {}, ulimit -l {}", show(files, 1), show(locked, 1024)));
        let needed = SPARE_DESCRIPTORS + 2 * (comm.size() - self.ranks.len()) as u64;
        if let Some(files) = files.filter(|&files| files < needed) {
            self.warnings.push(format!("ulimit -n is {files}, and this job may need {needed}"));
        }
        let registers = comm.transport().is_some_and(|transport| transport.contains("registered memory"));
        if registers && locked.is_some_and(|locked| locked < LOCKED_FOR_A_FABRIC) {
            self.warnings.push(format!("ulimit -l is {}, which is little for a fabric", show(locked, 1024)));
        }
    }

    fn label(&self) -> String {
        format!("{} (rank {})", self.name, self.ranks[0])
    }
}

fn list(items: oxccl::Result<Vec<String>>) -> String {
    match items {
        Ok(items) if items.is_empty() => "none".into(),
        Ok(items) => items.join(", "),
        Err(error) => format!("none: {error}"),
    }
}

/// The facts of all hosts, from the first rank of each.
pub fn all_gather(comm: &Communicator, own: Option<Facts>) -> Result<Vec<Facts>> {
    let own = own.as_ref().map(serde_json::to_vec).transpose()?.unwrap_or_default();
    let mut lengths = vec![own.len() as u64; comm.size()];
    comm.all_gather(&mut lengths)?;
    let lengths: Vec<_> = lengths.into_iter().map(|length| length as usize).collect();
    let mut all = vec![0u8; lengths.iter().sum()];
    comm.all_gather_v((&own, &mut all), &lengths)?;
    Ok(serde_json::Deserializer::from_slice(&all).into_iter().collect::<Result<_, _>>()?)
}

/// What all hosts share is said once.
pub fn describe(hosts: &[Facts], ranks: usize) -> String {
    let is_shared = |topic: &_| hosts.iter().all(|host| host.topics.contains(topic));
    let lines = |host: &Facts, shared: bool| -> String {
        let topics = host.topics.iter().filter(|topic| is_shared(topic) == shared);
        topics
            .map(|(topic, shown, _)| {
                format!(
                    "  {topic:<11} {}\n",
                    shown.escape_debug().to_string().replace("\\\"", "\"").replace("\\'", "'")
                )
            })
            .collect()
    };
    let mut text = format!(
        "{} on {}\n{}\n",
        counted(ranks, "rank"),
        counted(hosts.len(), "host"),
        lines(&hosts[0], true)
    );
    for host in hosts.iter().filter(|_| hosts.len() > 1) {
        text += &format!(
            "{}, with {}\n{}\n",
            host.label(),
            counted(host.ranks.len(), "rank"),
            lines(host, false)
        );
    }
    text
}

pub fn findings(hosts: &[Facts]) -> Vec<String> {
    let mut by_topic: BTreeMap<&str, BTreeMap<&str, Vec<&Facts>>> = BTreeMap::new();
    for host in hosts {
        for (topic, common) in
            host.topics.iter().filter_map(|(topic, _, common)| Some((topic, common.as_ref()?)))
        {
            by_topic.entry(topic).or_default().entry(common).or_default().push(host);
        }
    }
    let mut findings = Vec::new();
    for (topic, values) in by_topic {
        let mut values: Vec<_> = values.into_iter().collect();
        values.sort_by_key(|(_, hosts)| (std::cmp::Reverse(hosts.len()), hosts[0].ranks[0]));
        let (usual, majority) = &values[0];
        for (value, hosts) in &values[1..] {
            let more = if hosts.len() > 1 { format!(" and {} more", hosts.len() - 1) } else { String::new() };
            let (odd, other) = (hosts[0].label(), majority[0].label());
            findings.push(format!("{topic}: {value:?} on {odd}{more}, but {usual:?} on {other}"));
        }
    }
    for host in hosts {
        findings.extend(host.warnings.iter().map(|warning| format!("{}: {warning}", host.label())));
    }
    findings
}
