//! Start-ups across network namespaces.

use std::ffi::CString;
use std::io::{self, BufRead, BufReader, Write};
use std::net::TcpStream;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;
use std::{env, fs, ptr};

use oxccl_testkit::hosts::{Hosts, without_a_network};

use super::super::address_server;
use super::super::tree::FAN_OUT;
use super::*;
use crate::bootstrap::id::RootLocation;

/// Makes an id on `host`, and passes it through its text.
fn make_id(hosts: &Hosts, host: usize, settings: &Settings) -> UniqueId {
    let id = hosts.run(host, || Rendezvous::announce(UniqueId::local()?, settings));
    id.unwrap().to_string().parse().unwrap()
}

fn port_of(id: &UniqueId) -> u16 {
    let RootLocation::AskMaker(advertised) = &id.root_location else { panic!("{id} is local") };
    advertised.addresses().next().unwrap().port()
}

fn is_listening(hosts: &Hosts, host: usize, port: u16) -> bool {
    hosts.run(host, || TcpStream::connect((hosts.ip(host), port)).is_ok())
}

/// Not at once, since a child that another test is forking may hold the socket for a moment.
fn assert_closes(hosts: &Hosts, host: usize, port: u16) {
    let start = Instant::now();
    while is_listening(hosts, host, port) {
        assert!(start.elapsed() < PATIENT, "port {port} stays open");
        thread::sleep(Duration::from_millis(50));
    }
}

/// Puts each rank on its host, and checks that each gets the address that connects.
fn run_across(hosts: &Hosts, id: &UniqueId, layout: &[usize]) {
    let outcomes = job(layout.len(), |rank| {
        hosts.enter(layout[rank]);
        start_up(id, rank, layout.len())
    });
    for (outcome, &host) in outcomes.iter().zip(layout) {
        assert_eq!(outcome.ip, hosts.ip(host));
    }
}

#[test]
#[ignore = "needs root"]
fn the_working_link_is_found_wherever_the_maker_is() {
    let plan = Hosts::plan(4).decoy_bridge().dead_link();
    for hosts in [plan.build(), plan.ipv6_only().build()] {
        // With rank 0, with a client, and with no rank.
        for maker in [1, 0, 3] {
            let id = make_id(&hosts, maker, &Settings::default());
            run_across(&hosts, &id, &[1, 0, 2, 1, 0]);
            assert_closes(&hosts, maker, port_of(&id));
        }
    }
}

#[test]
#[ignore = "needs root"]
fn one_host_needs_no_interface_and_no_maker() {
    let id = without_a_network(|| UniqueId::new().unwrap());
    assert_eq!(id.root_location, RootLocation::Local);
    let hosts = Hosts::plan(1).build();
    for id in [id, make_id(&hosts, 0, &Settings::default())] {
        without_a_network(|| job(4, |rank| start_up(&id, rank, 4)));
    }
}

#[test]
#[ignore = "needs root"]
fn ids_share_a_port_until_the_last_is_used_or_expires() {
    let hosts = Hosts::plan(2).build();
    let ids = [(); 2].map(|()| make_id(&hosts, 0, &Settings::default()));
    assert_eq!(port_of(&ids[0]), port_of(&ids[1]));
    for id in &ids {
        assert!(is_listening(&hosts, 0, port_of(id)));
        run_across(&hosts, id, &[0, 1]);
    }
    assert_closes(&hosts, 0, port_of(&ids[0]));

    let register =
        || address_server::register(&UniqueId::local()?, &Settings::default(), Duration::from_secs(1));
    let port = hosts.run(0, register).unwrap().unwrap().addresses().next().unwrap().port();
    assert_closes(&hosts, 0, port);
}

#[test]
#[ignore = "needs root"]
fn the_interface_and_the_ports_can_be_chosen() {
    let hosts = Hosts::plan(2).dead_link().build();
    let chosen = settings(&[("OXCCL_IFACE", "eth"), ("OXCCL_PORTS", "50000-50001")]);
    let id = make_id(&hosts, 0, &chosen);
    assert_eq!(port_of(&id), 50000);
    let outcomes = job(2, |rank| {
        hosts.enter(rank);
        while rank == 1 && !is_listening(&hosts, 0, 50001) {
            thread::sleep(Duration::from_millis(10));
        }
        if rank == 1 {
            assert!(hosts.run(0, || TcpStream::connect((hosts.dead_ip(0), 50001)).is_err()));
        }
        exchange(Rendezvous::meet(&id, rank, 2, &chosen, Deadline::after(PATIENT), None)?, rank, 2)
    });
    assert_eq!([outcomes[0].ip, outcomes[1].ip], [hosts.ip(0), hosts.ip(1)]);
}

#[test]
#[ignore = "needs root"]
fn an_unreachable_maker_is_explained() {
    let hosts = Hosts::plan(2).decoy_bridge().dead_link().build();
    let id = make_id(&hosts, 0, &Settings::default());
    let port = port_of(&id);
    address_server::retire(&id);
    for outcome in threads(2, |rank| hosts.run(1, || meet(&id, rank, 3, Duration::from_secs(2)))) {
        assert_fails(&outcome, ErrorKind::Timeout, "waiting for rank 2");
    }
    for rank in [0, 1] {
        let outcome = hosts.run(1, || meet(&id, rank, 2, Duration::from_secs(1)));
        for words in [
            format!("{}:{port}: ", hosts.dead_ip(0)),
            format!("{}:{port}: Connection refused", hosts.ip(0)),
            format!("172.17.0.1:{port}: this host's own address"),
            "OXCCL_IFACE chooses an interface, and OXCCL_PORTS".into(),
        ] {
            assert_fails(&outcome, ErrorKind::Timeout, &words);
        }
    }
}

#[test]
#[ignore = "needs root"]
fn two_ranks_0_on_different_hosts_are_found() {
    let hosts = Hosts::plan(2).build();
    let id = make_id(&hosts, 0, &Settings::default());
    for outcome in threads(2, |host| hosts.run(host, || meet(&id, 0, 2, PATIENT))) {
        assert_fails(&outcome, ErrorKind::Mismatch, "claim to be rank 0");
    }
}

#[test]
#[ignore = "needs root"]
fn a_vanished_host_is_named() {
    let hosts = Hosts::plan(3).build();
    let id = UniqueId::at(&hosts.ip(0).to_string(), 29500, b"").unwrap();
    let (start, impatient) = (Instant::now(), settings(&[("OXCCL_HOST_TIMEOUT", "5s")]));
    // Rank 3 never comes, so the others are waiting when the link goes.
    let outcomes = threads(4, |rank| {
        if rank == 3 {
            thread::sleep(Duration::from_secs(2));
            hosts.cut(2);
            return None;
        }
        Some(hosts.run(rank, || Rendezvous::meet(&id, rank, 4, &impatient, Deadline::after(PATIENT), None)))
    });
    for (outcome, lost) in outcomes.iter().flatten().zip([2, 2, 0]) {
        assert_fails(outcome, ErrorKind::RankLost, &format!("the host of rank {lost} stopped answering"));
    }
    assert!(start.elapsed() < 4 * impatient.host_timeout);
}

#[test]
#[ignore = "needs root"]
fn a_name_may_come_late_and_mean_loopback_on_its_own_host() {
    let hosts = Hosts::plan(2).build();
    let files = [(); 2].map(|()| tempfile::NamedTempFile::new().unwrap());
    fs::write(&files[0], "127.0.1.1 master\n").unwrap();
    let id = UniqueId::at("master", 29500, b"secret").unwrap();
    let layout = [0, 0, 1];
    let outcomes = job(3, |rank| {
        hosts.enter(layout[rank]);
        use_hosts_file(files[layout[rank]].path());
        if rank == 2 {
            assert_fails(
                &meet(&id, 2, 3, Duration::from_secs(1)),
                ErrorKind::Timeout,
                "cannot resolve master",
            );
        } else if rank == 0 {
            thread::sleep(Duration::from_secs(3));
            fs::write(&files[1], format!("{} master\n", hosts.ip(0))).unwrap();
        }
        start_up(&id, rank, 3)
    });
    assert!(outcomes.iter().zip(layout).all(|(outcome, host)| outcome.ip == hosts.ip(host)));
}

/// For this thread and those that it starts.
fn use_hosts_file(path: &Path) {
    let path = CString::new(path.as_os_str().as_bytes()).unwrap();
    // SAFETY: the strings are valid, and the mounts are private to this thread before any is changed.
    unsafe {
        assert_eq!(libc::unshare(libc::CLONE_NEWNS), 0);
        let private = libc::MS_REC | libc::MS_PRIVATE;
        assert_eq!(libc::mount(ptr::null(), c"/".as_ptr(), ptr::null(), private, ptr::null()), 0);
        assert_eq!(
            libc::mount(path.as_ptr(), c"/etc/hosts".as_ptr(), ptr::null(), libc::MS_BIND, ptr::null()),
            0
        );
    }
}

#[test]
#[ignore = "needs root"]
fn the_roots_bytes_are_linear_in_ranks() {
    let hosts = Hosts::plan(5).decoy_bridge().dead_link().build();
    let layout: Vec<_> = (0..MANY).map(|rank| if rank == 0 { 0 } else { 1 + rank % 4 }).collect();
    run_across(&hosts, &make_id(&hosts, 0, &Settings::default()), &layout);
    // A star would send each rank's KiB to all the others.
    let (traffic, allowance) = (hosts.traffic(0), (MANY * (FAN_OUT + 8)) as u64 * 1024);
    assert!((MANY as u64 * 1024..allowance).contains(&traffic.sent), "{traffic:?}");
    assert!(traffic.received < allowance, "{traffic:?}");
}

/// The maker is a process of its own, as a launcher is, and so must be told that the id is done with.
#[test]
#[ignore = "needs root"]
fn a_maker_that_is_another_process_closes_its_port() {
    const ROLE: &str = "TEST_IS_MAKER";
    if env::var_os(ROLE).is_some() {
        for _ in io::stdin().lines() {
            eprintln!("{}", UniqueId::new().unwrap());
        }
        return;
    }
    let hosts = Hosts::plan(2).build();
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([thread::current().name().unwrap(), "--exact", "--ignored", "--nocapture"]).env(ROLE, "1");
    hosts.place(0, command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped()));
    let mut maker = command.spawn().unwrap();
    let mut ids = BufReader::new(maker.stderr.take().unwrap()).lines();
    for layout in [[0, 1], [1, 0]] {
        writeln!(maker.stdin.as_ref().unwrap()).unwrap();
        let id = ids.next().unwrap().unwrap().parse().unwrap();
        run_across(&hosts, &id, &layout);
        assert_closes(&hosts, 0, port_of(&id));
    }
    assert!(maker.wait().unwrap().success());
}
