//! Start-ups that succeed, over Unix sockets and loopback.

use std::io::Write;
use std::net::TcpStream;

use super::super::network;
use super::super::tree::FAN_OUT;
use super::*;

#[test]
fn an_id_serves_again_with_a_fresh_key() {
    for id in [UniqueId::local().unwrap(), UniqueId::new().unwrap()] {
        let keys = [1, 2, 5, 5].map(|size| {
            let outcomes = job(size, |rank| start_up(&id, rank, size));
            assert!(outcomes.iter().all(|outcome| outcome.ip == LOOPBACK));
            outcomes[0].key
        });
        assert!((1..keys.len()).all(|index| !keys[..index].contains(&keys[index])));
    }
}

#[test]
fn no_rank_of_a_large_job_has_more_than_a_few_links() {
    let (local, port) = (UniqueId::local().unwrap(), free_port());
    let by_unix = job(MANY, |rank| start_up(&local, rank, MANY));
    let by_tcp = job(MANY, |rank| start_up(&over_loopback(port, rank, ""), rank, MANY));
    for outcomes in [by_unix, by_tcp] {
        assert_eq!(outcomes.iter().map(|outcome| outcome.children).max(), Some(FAN_OUT));
    }
}

#[test]
fn the_largest_star_and_the_smallest_tree() {
    let id = UniqueId::local().unwrap();
    for (size, children) in [(256, 255), (257, FAN_OUT)] {
        assert_eq!(job(size, |rank| start_up(&id, rank, size))[0].children, children);
    }
}

#[test]
fn jobs_on_different_ports_do_not_meet() {
    let ports = [free_port(), free_port()];
    let keys = threads(2, |index| {
        let id = UniqueId::at("127.0.0.1", ports[index], b"").unwrap();
        job(3, |rank| start_up(&id, rank, 3))[0].key
    });
    assert_ne!(keys[0], keys[1]);
}

#[test]
fn clients_wait_for_a_late_rank_0_whose_name_is_loopback() {
    let port = free_port();
    job(3, |rank| {
        thread::sleep(Duration::from_millis(if rank == 0 { 300 } else { 0 }));
        start_up(&UniqueId::at(["localhost", " LocalHost ", "[127.0.0.1]"][rank], port, b"secret")?, rank, 3)
    });
}

#[test]
fn a_route_that_opens_late_and_loses_the_race_does_not_mean_a_death() {
    let port = free_port();
    job(2, |rank| {
        // The client's Unix route is refused at first, and then silent until TCP has overtaken it.
        let _silent = (rank == 0).then(|| {
            thread::sleep(Duration::from_millis(200));
            let listener = network::listen_locally(&network::socket_name(&over_loopback(port, 1, ""), 0));
            thread::sleep(Duration::from_millis(200));
            listener.unwrap()
        });
        start_up(&over_loopback(port, rank, ""), rank, 2)
    });
}

#[test]
fn strays_neither_join_nor_hold_up_a_job() {
    let port = free_port();
    job(2, |rank| {
        let connect = || loop {
            match TcpStream::connect((LOOPBACK, port)) {
                Ok(stream) => break stream,
                Err(_) => thread::sleep(Duration::from_millis(5)),
            }
        };
        let huge = [2, 255, 255, 255, 255];
        let unproven = [&[1, 88, 0, 0, 0][..], &[0; 88]].concat();
        let noises: [&[u8]; 5] = [b"GET / HTTP/1.1\r\n\r\n", &huge, &unproven, &unproven[..9], &[]];
        // More than the listener has room for. They stay until the job has ended.
        let mut strays: Vec<_> = (0..rank * 400).map(|_| connect()).collect();
        strays.iter_mut().zip(noises).for_each(|(stray, noise)| drop(stray.write_all(noise)));
        start_up(&over_loopback(port, rank, "secret"), rank, 2)
    });
}

#[test]
fn a_bad_host_or_port_is_refused() {
    for host in ["", " ", "two words", "a\0b", &"x".repeat(256)] {
        assert_fails(&UniqueId::at(host, 1, b""), ErrorKind::InvalidArgument, "a name or an IP address");
    }
    assert_fails(&UniqueId::at("host", 0, b""), ErrorKind::InvalidArgument, "from 1 to 65535");
}

#[test]
fn interfaces_and_ports_as_people_type_them() {
    for (text, ports) in
        [("50000-50100", 50000..=50100), (" '80 : 90' ", 80..=90), ("7..9", 7..=9), ("443", 443..=443)]
    {
        assert_eq!(settings(&[("OXCCL_PORTS", text)]).ports, Some(ports));
    }
    for text in ["0", "9-7", "1-65536", "-5", "5-", "http"] {
        assert_fails(
            &Settings::default().set("OXCCL_PORTS", text),
            ErrorKind::InvalidArgument,
            "50000-50100",
        );
    }
    assert_eq!(settings(&[("OXCCL_IFACE", " enP5s0 ")]).iface.unwrap().to_string(), "enP5s0");
    let absent = Rendezvous::announce(UniqueId::local().unwrap(), &settings(&[("OXCCL_IFACE", "=LO")]));
    assert_fails(&absent, ErrorKind::InvalidArgument, "OXCCL_IFACE==LO matches no interface");
}
