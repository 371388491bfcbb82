//! The TCP transport's hello and frames, over loopback. If the first byte is odd, a true hello precedes
//! the rest. Without one, nothing may be delivered.

#![no_main]

use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::sync::LazyLock;
use std::time::Duration;

use oxccl::backend::transport::{Endpoint, Posted, Stream, Transfer, Transport};
use oxccl_tcp::TcpEndpoint;
use oxccl_os::net::WireAddress;

const HELLO_BYTES: usize = 48;

/// One of two ranks, both of which it believes to be at `peer`, or else at its own address.
fn open(rank: usize, peer: Option<SocketAddr>) -> (Box<dyn Transport>, SocketAddr) {
    let endpoint = Box::new(TcpEndpoint::open(Ipv4Addr::LOCALHOST.into(), None).unwrap());
    let own = endpoint.local_address();
    let address = WireAddress::from(peer.unwrap_or(own));
    (endpoint.connect(rank, &[bytemuck::bytes_of(&address); 2], [7; 16]).unwrap(), own)
}

fn transfer(peer: usize, buffer: &mut [u8]) -> Transfer {
    let (address, bytes) = (buffer.as_mut_ptr(), buffer.len());
    Transfer { peer, stream: Stream::Collective, tag: 0, address, bytes, token: 0 }
}

/// What rank 1 says first to rank 0.
static HELLO: LazyLock<[u8; HELLO_BYTES]> = LazyLock::new(|| {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let (mut transport, _) = open(1, listener.local_addr().ok());
    // SAFETY: it has no bytes.
    unsafe { transport.send(transfer(0, &mut [])) }.unwrap();
    let ((mut stream, _), mut hello) = (listener.accept().unwrap(), [0; HELLO_BYTES]);
    transport.poll(&mut Vec::new()).unwrap();
    stream.read_exact(&mut hello).unwrap();
    hello
});

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((&choice, data)) = data.split_first() else { return };
    // The fuzzer can learn the true hello from the comparisons that it watches.
    let is_rank = choice % 2 == 1 || data.starts_with(&*HELLO);
    let mut buffers = [0, 9, 100, 20_000].map(|bytes| vec![0; bytes]);
    let (mut transport, address) = open(0, None);
    let mut stream = TcpStream::connect(address).unwrap();
    // Or the ports would run out.
    rustix::net::sockopt::set_socket_linger(&stream, Some(Duration::ZERO)).unwrap();
    stream.write_all(&[&HELLO[..usize::from(choice % 2) * HELLO_BYTES], data].concat()).unwrap();
    let mut finished = Vec::new();
    for buffer in &mut buffers {
        // SAFETY: the buffers outlive the transport.
        let posted = unsafe { transport.receive(transfer(1, buffer)) }.unwrap();
        (0..2).for_each(|_| _ = transport.poll(&mut finished).unwrap());
        assert!(is_rank || posted == Posted::Pending && finished.is_empty());
        if finished.iter().any(|completion| completion.outcome.is_err()) {
            break;
        }
    }
    drop(stream);
    transport.abandon();
});
