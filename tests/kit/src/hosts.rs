//! Hosts on a switch, made of network namespaces. This needs root and `ip`.
//!
//! ```ignore
//! let hosts = Hosts::plan(2).decoy_bridge().dead_link().build();
//! let id = hosts.run(0, || UniqueId::new().unwrap());
//! hosts.place(1, &mut command);
//! ```
//!
//! The namespaces have no names and no route out. They end with their last descriptor, thread and
//! process, so nothing is left behind even if the test is killed.

use std::ffi::CStr;
use std::fs::{self, File};
use std::io::{self, Write};
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::process::CommandExt;
use std::process::{self, Command, Stdio};
use std::sync::atomic::{AtomicU8, Ordering};
use std::time::{Duration, Instant};
use std::{panic, ptr, thread};

/// Hosts that have not been built.
#[derive(Clone, Copy, Default)]
#[must_use]
pub struct Plan {
    count: usize,
    decoy_bridge: bool,
    dead_link: bool,
    second_network: bool,
    ipv6_only: bool,
    link_local_only: bool,
    loss: u32,
}

impl Plan {
    /// Gives each host a `docker0`, with the same address on all.
    pub fn decoy_bridge(self) -> Self {
        Self { decoy_bridge: true, ..self }
    }

    /// Gives each host a `dead0`, which comes before `eth0` and has a carrier, but leads nowhere.
    pub fn dead_link(self) -> Self {
        Self { dead_link: true, ..self }
    }

    /// Gives each host an `eth1`, on a switch of its own.
    pub fn second_network(self) -> Self {
        Self { second_network: true, ..self }
    }

    pub fn ipv6_only(self) -> Self {
        Self { ipv6_only: true, ..self }
    }

    /// Leaves each host only the IPv6 addresses that its kernel makes up.
    pub fn link_local_only(self) -> Self {
        Self { link_local_only: true, ipv6_only: true, ..self }
    }

    /// Makes each host lose this many of every 100 packets that come from others. This needs `nft`.
    pub fn lossy(self, loss: u32) -> Self {
        Self { loss, ..self }
    }

    pub fn build(self) -> Hosts {
        // Each has addresses of its own, since a process shares one listener among ids with equal ones.
        static BUILT: AtomicU8 = AtomicU8::new(0);
        let hosts = Hosts {
            plan: self,
            serial: BUILT.fetch_add(1, Ordering::Relaxed),
            switch: new_namespace(),
            hosts: (0..self.count).map(|_| new_namespace()).collect(),
        };
        for bridge in ["switch", "second"] {
            ip(&hosts.switch, &format!("link add {bridge} up type bridge mcast_snooping 0"));
        }
        (0..self.count).for_each(|host| hosts.wire(host));
        hosts.hosts.iter().chain([&hosts.switch]).for_each(wait_for_carriers);
        hosts
    }
}

/// Hosts that reach each other by `eth0`.
pub struct Hosts {
    plan: Plan,
    serial: u8,
    switch: File,
    hosts: Vec<File>,
}

/// Bytes that have crossed a host's interface.
#[derive(Clone, Copy, Debug)]
pub struct Traffic {
    pub sent: u64,
    pub received: u64,
}

impl Hosts {
    pub fn plan(count: usize) -> Plan {
        assert!(count < 250);
        Plan { count, ..Plan::default() }
    }

    pub fn count(&self) -> usize {
        self.hosts.len()
    }

    /// The address of `eth0`.
    pub fn ip(&self, host: usize) -> IpAddr {
        self.address(0, host)
    }

    /// The address of `dead0`.
    pub fn dead_ip(&self, host: usize) -> IpAddr {
        self.address(1, host)
    }

    /// The address of `eth1`.
    pub fn second_ip(&self, host: usize) -> IpAddr {
        self.address(2, host)
    }

    /// Moves this thread to `host` for good, with the threads and processes that it starts.
    pub fn enter(&self, host: usize) {
        enter(self.hosts[host].as_raw_fd()).unwrap();
    }

    /// Runs `body` on `host`, and waits for it.
    pub fn run<T: Send>(&self, host: usize, body: impl FnOnce() -> T + Send) -> T {
        run_in(&self.hosts[host], body)
    }

    /// Makes `command` start on `host`.
    pub fn place(&self, host: usize, command: &mut Command) {
        place(&self.hosts[host], command);
    }

    /// Drops all traffic to and from `host` at the switch. The host sees no change in its link.
    pub fn cut(&self, host: usize) {
        ip(&self.switch, &format!("link set port{host} nomaster"));
    }

    pub fn mend(&self, host: usize) {
        ip(&self.switch, &format!("link set port{host} master switch"));
    }

    /// Like [`cut`](Self::cut), for `eth1`.
    pub fn cut_second(&self, host: usize) {
        ip(&self.switch, &format!("link set other{host} nomaster"));
    }

    /// Lets every host send so many megabits a second on `interface`.
    pub fn limit(&self, interface: &str, megabits: u32) {
        let rule =
            format!("qdisc replace dev {interface} root tbf rate {megabits}mbit burst 128k latency 50ms");
        for namespace in &self.hosts {
            let mut command = Command::new("tc");
            place(namespace, command.args(rule.split(' ')));
            assert!(command.status().expect("these tests need `tc`, from iproute2").success());
        }
    }

    /// On `eth0`.
    pub fn traffic(&self, host: usize) -> Traffic {
        self.traffic_on(host, "eth0")
    }

    pub fn traffic_on(&self, host: usize, interface: &str) -> Traffic {
        let table = self.run(host, || fs::read_to_string("/proc/thread-self/net/dev").unwrap());
        let row =
            table.lines().find_map(|line| line.trim().strip_prefix(interface)?.strip_prefix(':')).unwrap();
        let counters: Vec<u64> = row.split_whitespace().map(|counter| counter.parse().unwrap()).collect();
        Traffic { received: counters[0], sent: counters[8] }
    }

    /// Every TCP socket that listens on `host`.
    pub fn listeners(&self, host: usize) -> Vec<SocketAddr> {
        let output = self.run(host, || Command::new("ss").arg("-Hltn").output().unwrap());
        assert!(output.status.success());
        let local = |row: &str| row.split_whitespace().nth(3).unwrap().replace('*', "[::]").parse().unwrap();
        String::from_utf8(output.stdout).unwrap().lines().map(local).collect()
    }

    fn address(&self, network: u8, host: usize) -> IpAddr {
        match self.plan.ipv6_only {
            true => {
                Ipv6Addr::new(0xfd00, self.serial.into(), network.into(), 0, 0, 0, 0, host as u16 + 1).into()
            }
            false => [10, self.serial, network, host as u8 + 1].into(),
        }
    }

    fn wire(&self, host: usize) {
        let switch = format!("/proc/{}/fd/{}", process::id(), self.switch.as_raw_fd());
        let (suffix, decoy) =
            if self.plan.ipv6_only { ("/64 nodad", "fd17::1") } else { ("/24", "172.17.0.1") };
        let (mut own, mut switches) = ("link set lo up\n".to_owned(), String::new());
        let mut add = |name: &str, port: &str, address: String| {
            own += &format!("link add {name} type veth peer name {port}{host} netns {switch}\n");
            if !self.plan.link_local_only {
                own += &format!("address add {address}{suffix} dev {name}\n");
            }
            own += &format!("link set {name} up\n");
            switches += &format!("link set {port}{host} up\n");
        };
        if self.plan.decoy_bridge {
            add("docker0", "container", decoy.into());
        }
        if self.plan.dead_link {
            add("dead0", "nowhere", self.dead_ip(host).to_string());
        }
        add("eth0", "port", self.ip(host).to_string());
        if self.plan.second_network {
            add("eth1", "other", self.second_ip(host).to_string());
            switches += &format!("link set other{host} master second\n");
        }
        if self.plan.ipv6_only {
            own += "address delete 127.0.0.1/8 dev lo\n";
        }
        ip(&self.hosts[host], &own);
        if self.plan.loss > 0 {
            let rule = format!("iifname != lo numgen random mod 100 < {} drop", self.plan.loss);
            self.run(host, || nft(&format!("table inet loss {{ chain input {{ {INPUT}; {rule}; }}; }}")));
        }
        ip(&self.switch, &switches);
        self.mend(host);
    }
}

/// The value of `OXCCL_PORTS` under which [`hold_back_data`] can tell data from control.
pub const PORTS: &str = "20000-20099";

const INPUT: &str = "type filter hook input priority 0";

/// For `time`, this thread's host loses the data that ranks send to it, and nothing on their control links.
/// `data_ports` are those of the TCP transport. libfabric's lie outside [`PORTS`].
pub fn hold_back_data(data_ports: &[u16], time: Duration) {
    let ports: String = data_ports.iter().map(|port| format!(", {port}")).collect();
    let is_data = [
        format!("tcp sport {{ 0{ports} }}"),
        format!("tcp dport {{ 0{ports} }}"),
        format!("tcp sport != {PORTS} tcp dport != {PORTS}"),
    ];
    let rules: String =
        is_data.iter().map(|test| format!("iifname != lo meta l4proto @held {test} drop; ")).collect();
    nft(&format!(
        "table inet hold {{ set held {{ type inet_proto; flags timeout; }}; chain input {{ {INPUT}; {rules} }}; }}
        add element inet hold held {{ tcp timeout {}ms }}",
        time.as_millis()
    ));
}

fn nft(script: &str) {
    let status = Command::new("nft").arg(script).status();
    assert!(
        status.expect("these tests need `nft`, from the package nftables").success(),
        "nft failed on:\n{script}"
    );
}

/// Runs `body` on a host that has no interface, not even loopback.
pub fn without_a_network<T: Send>(body: impl FnOnce() -> T + Send) -> T {
    run_in(&new_namespace(), body)
}

/// Shows this thread, and those that it starts, an empty folder in place of `folder`, as a container may.
pub fn cover(folder: &CStr) {
    let (none, private) = (ptr::null(), libc::MS_REC | libc::MS_PRIVATE);
    // SAFETY: the strings are valid, and the mounts change only once this thread has a private copy.
    let is_covered = unsafe {
        libc::unshare(libc::CLONE_NEWNS) == 0
            && libc::mount(none, c"/".as_ptr(), none, private, ptr::null()) == 0
            && libc::mount(c"empty".as_ptr(), folder.as_ptr(), c"tmpfs".as_ptr(), 0, ptr::null()) == 0
    };
    assert!(is_covered, "a mount namespace needs root: {}", io::Error::last_os_error());
}

fn new_namespace() -> File {
    on_a_thread(|| {
        // SAFETY: it changes only this thread's network.
        let status = unsafe { libc::unshare(libc::CLONE_NEWNET) };
        assert_eq!(status, 0, "a network namespace needs root: {}", io::Error::last_os_error());
        File::open("/proc/thread-self/ns/net").unwrap()
    })
}

fn enter(namespace: RawFd) -> io::Result<()> {
    // SAFETY: it changes only this thread's network.
    if unsafe { libc::setns(namespace, libc::CLONE_NEWNET) } == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}

fn run_in<T: Send>(namespace: &File, body: impl FnOnce() -> T + Send) -> T {
    on_a_thread(|| {
        enter(namespace.as_raw_fd()).unwrap();
        body()
    })
}

fn on_a_thread<T: Send>(body: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(body).join()).unwrap_or_else(|panic| panic::resume_unwind(panic))
}

fn place(namespace: &File, command: &mut Command) {
    let namespace = namespace.try_clone().unwrap();
    // SAFETY: the hook makes one system call.
    unsafe { command.pre_exec(move || enter(namespace.as_raw_fd())) };
}

/// Runs one command of `ip` a line, and returns their output.
fn ip(namespace: &File, script: &str) -> String {
    let mut command = Command::new("ip");
    command.args(["-brief", "-batch", "-"]).stdin(Stdio::piped()).stdout(Stdio::piped());
    place(namespace, &mut command);
    let mut child = command.spawn().expect("these tests need `ip`, from the package iproute2");
    writeln!(child.stdin.take().unwrap(), "{script}").unwrap();
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success(), "ip failed on:\n{script}");
    String::from_utf8(output.stdout).unwrap()
}

/// The kernel may take a second to notice them.
fn wait_for_carriers(namespace: &File) {
    let start = Instant::now();
    while ip(namespace, "link show type veth")
        .lines()
        .any(|line| line.split_whitespace().nth(1) != Some("UP"))
    {
        assert!(start.elapsed() < Duration::from_secs(20), "a link never came up");
        thread::sleep(Duration::from_millis(20));
    }
}
