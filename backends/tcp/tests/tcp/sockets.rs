//! Listening, dialing and forking.

use std::io::{self, Read, Write};
use std::net::{Ipv6Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use oxccl_os::net::{Socket, WireAddress, accept, dial, keep_alive, listen};
use oxccl_testkit::transport::rank::{Message, until};
use rustix::io::{FdFlags, fcntl_getfd};
use rustix::net::sockopt;

use crate::{V4, V6, ranks};

fn connect(listener: &Socket, address: SocketAddr) -> (Socket, Socket) {
    let (near, mut far) = (dial(address).unwrap(), None);
    until("the dial", || near.is_connected().unwrap());
    until("the caller", || {
        far = accept(listener).unwrap();
        far.is_some()
    });
    (near, far.unwrap())
}

fn is_at_end(mut socket: &Socket) -> bool {
    matches!(socket.read(&mut [0]), Ok(0))
}

#[test]
fn an_address_survives_the_wire() {
    for text in ["127.0.0.1:1", "10.1.2.3:65535", "[::1]:258", "[fd00::1:2]:80", "0.0.0.0:0", "[::]:0"] {
        let address: SocketAddr = text.parse().unwrap();
        assert_eq!(SocketAddr::from(WireAddress::from(address)), address);
    }
}

#[test]
fn sockets_never_block_and_close_on_exec() {
    let (listener, address) = listen(V4, None).unwrap();
    assert!(accept(&listener).unwrap().is_none());
    let (near, far) = connect(&listener, address);
    assert_eq!(near.local_address().unwrap(), far.peer_address().unwrap());
    assert!(sockopt::tcp_nodelay(&near).unwrap() && sockopt::tcp_nodelay(&far).unwrap());
    let (unix, _other) = UnixStream::pair().unwrap();
    for mut socket in [&near, &far, &Socket::adopt(unix).unwrap()] {
        assert_eq!(socket.read(&mut [0]).unwrap_err().kind(), io::ErrorKind::WouldBlock);
        assert_eq!(fcntl_getfd(socket).unwrap(), FdFlags::CLOEXEC);
    }
}

#[test]
#[ignore = "needs IPv6"]
fn the_unspecified_address_takes_both_families() {
    let (listener, address) = listen(Ipv6Addr::UNSPECIFIED.into(), None).unwrap();
    for ip in [V4, V6] {
        let (_, far) = connect(&listener, SocketAddr::new(ip, address.port()));
        assert_eq!(far.peer_address().unwrap().ip(), ip);
    }
}

#[test]
fn a_port_range_is_used_up_and_then_named() {
    // An address that no other test uses, and ports below the ephemeral ones.
    let (ip, ports) =
        ([127, 77, (std::process::id() >> 8) as u8, std::process::id() as u8].into(), 23_417..=23_419);
    let mut open: Vec<_> = ports.clone().map(|_| listen(ip, Some(ports.clone())).unwrap()).collect();
    assert!(open.iter().map(|(_, address)| address.port()).eq(ports.clone()));
    let error = listen(ip, Some(ports.clone())).unwrap_err().to_string();
    assert!(error.contains("23417 to 23419") && error.contains("OXCCL_PORTS"), "{error}");

    // The side that closes first lingers, which must not keep the port from the next job.
    let (listener, address) = open.remove(1);
    let (near, far) = connect(&listener, address);
    drop((far, near, listener));
    until("the port", || listen(ip, Some(ports.clone())).is_ok_and(|(_, again)| again == address));
}

#[test]
fn keep_alive_spares_a_peer_that_only_stays_silent() {
    let (listener, address) = listen(V4, None).unwrap();
    let (near, far) = connect(&listener, address);
    keep_alive(&near, Duration::MAX).unwrap();
    keep_alive(&near, Duration::ZERO).unwrap();
    assert!(sockopt::socket_keepalive(&near).unwrap());
    assert_eq!(sockopt::tcp_user_timeout(&near).unwrap(), 2000);
    (&near).write_all(b"!").unwrap();
    thread::sleep(Duration::from_millis(3500));
    assert!(near.is_connected().unwrap() && far.is_connected().unwrap());
}

/// Runs `parent` while a forked child lives, then `child` in the child, which must return true.
fn with_child(parent: impl FnOnce(), child: impl FnOnce() -> bool) {
    let (mut reader, writer) = io::pipe().unwrap();
    // SAFETY: the child calls only the allocator and the kernel, and never returns.
    unsafe {
        let pid = libc::fork();
        if pid == 0 {
            libc::alarm(60);
            libc::close(writer.as_raw_fd());
            libc::_exit(i32::from(!(reader.read_exact(&mut [0]).is_ok() && child())));
        }
        parent();
        (&writer).write_all(b"!").unwrap();
        let mut status = -1;
        assert_eq!((libc::waitpid(pid, &mut status, 0), status), (pid, 0));
    }
}

#[test]
fn a_forked_child_keeps_no_socket_open_but_may_make_its_own() {
    let (listener, address) = listen(V4, None).unwrap();
    let (near, far) = connect(&listener, address);
    let (unix, unix_far) = UnixStream::pair().unwrap();
    let (unix, unix_far) = (Socket::adopt(unix).unwrap(), Socket::adopt(unix_far).unwrap());
    // This takes a number that a socket had, and must be left alone.
    drop(dial(address));
    let (mut reader, mut writer) = io::pipe().unwrap();
    with_child(
        || {
            drop((near, unix));
            until("the ends", || is_at_end(&far) && is_at_end(&unix_far));
        },
        || {
            let is_dummy = fcntl_getfd(&far) == Ok(FdFlags::CLOEXEC) && (&far).write(b"!").is_err();
            let has_pipe = writer.write(b"!").is_ok() && reader.read(&mut [0]).is_ok();
            is_dummy && has_pipe && listen(V4, None).is_ok()
        },
    );
}

#[test]
fn a_forked_child_that_drops_the_transport_disturbs_nothing() {
    let ([mut me, mut peer], _) = ranks();
    let messages = [0, 1].map(|number| Message::new(number, 20_000));
    messages.into_iter().for_each(|message| peer.send_now(0, message));
    me.receive_now(1, messages[0]);
    with_child(
        || {},
        || {
            me.close();
            peer.close();
            true
        },
    );
    me.receive_now(1, messages[1]);
}
