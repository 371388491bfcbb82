//! Feeds a node what a broken peer might send after a true handshake, for `fuzz/targets` and the tests here.

use std::net::Ipv4Addr;
use std::time::{Duration, Instant};

use oxccl_backend::transport::{Completion, Endpoint, Posted, Stream, Transfer};
use oxccl_os::process::lock;

#[cfg(feature = "encryption")]
use {
    crate::encryption::{Cipher, Initiator, respond},
    rustix::io::Errno,
    std::{io::Read, mem::MaybeUninit},
};

use crate::{ChannelId, Member, Options, TcpEndpoint};

const CAPACITIES: [usize; 4] = [0, 9, 100, 20_000];
const MARGIN: usize = 64;

/// Writes what `bytes` gives for the data channel's id to a session's control or data connection, and then ends the
/// session. Returns how receives of [`CAPACITIES`] with tag 0 have ended. All must, and none may write past its buffer.
pub fn session(encrypts: bool, is_control: bool, bytes: &dyn Fn(ChannelId) -> Vec<u8>) -> Vec<Completion> {
    let options = Options {
        ip: Ipv4Addr::LOCALHOST.into(),
        other_ips: Vec::new(),
        ports: None,
        host_timeout: Duration::from_secs(30),
        encrypts,
    };
    // All calls have the same key, so none shares a node with another.
    let key = [7; 16];
    let members = [(); 2].map(|()| Member::new(&options, key).unwrap());
    let endpoints = members.each_ref().map(|member| Box::new(TcpEndpoint::new(member)));
    let (addresses, mut ranks) = (endpoints.each_ref().map(|endpoint| endpoint.address()), 0..);
    let mut buffers = CAPACITIES.map(|bytes| vec![0xEE; bytes + MARGIN]);
    let [mut me, mut peer] = endpoints.map(|endpoint| {
        endpoint.connect(ranks.next().unwrap(), &[&addresses[0], &addresses[1]], key).unwrap()
    });
    let (mut finished, start) = (Vec::new(), Instant::now());
    let is_in_time = || start.elapsed() < Duration::from_secs(30) || panic!("a transfer has not ended");

    let first = Transfer {
        peer: 0,
        stream: Stream::Collective,
        tag: 0,
        address: std::ptr::null_mut(),
        bytes: 0,
        token: 0,
    };
    // SAFETY: neither has any bytes.
    let posted = unsafe { [peer.send(first), me.receive(Transfer { peer: 1, ..first })] };
    assert_eq!(posted, [(); 2].map(|()| Ok(Posted::Pending)));
    while finished.len() < 2 && is_in_time() {
        peer.poll(&mut finished).and(me.poll(&mut finished)).unwrap();
        std::thread::yield_now();
    }
    finished.clear();

    let (channel, data) = members[1].node.state().data_channel(key);
    lock(&data).write_raw(is_control, &bytes(channel));
    for (token, buffer) in (0..).zip(&mut buffers) {
        let receive =
            Transfer { peer: 1, address: buffer.as_mut_ptr(), bytes: buffer.len() - MARGIN, token, ..first };
        // SAFETY: the buffers outlive the transport.
        unsafe { me.receive(receive) }.unwrap();
    }
    while finished.len() < CAPACITIES.len() && is_in_time() {
        me.poll(&mut finished).unwrap();
        std::thread::yield_now();
    }
    assert!(buffers.iter().all(|buffer| buffer.ends_with(&[0xEE; MARGIN])));
    finished
}

/// Both ends of a new encrypted stream.
#[cfg(feature = "encryption")]
pub fn ciphers() -> [Cipher; 2] {
    let (initiator, offer) = Initiator::new(&[7; 32]).unwrap();
    let (responder, secret, answer) = respond(&[7; 32], &offer).unwrap();
    let (initiator, same) = initiator.finish(&answer).unwrap();
    assert_eq!(secret, same);
    [initiator, responder]
}

/// What `cipher` makes of a stream that comes `step` bytes at a time, and the error that ends it.
#[cfg(feature = "encryption")]
pub fn decrypt_all(cipher: &mut Cipher, mut stream: &[u8], step: usize) -> (Vec<u8>, Errno) {
    let (mut plain, mut output) = (Vec::new(), [MaybeUninit::uninit(); 5000]);
    let mut source = |room: &mut [u8]| {
        let bytes = room.len().min(step);
        Some(stream.read(&mut room[..bytes]).unwrap()).filter(|&bytes| bytes > 0).ok_or(Errno::PIPE)
    };
    loop {
        match cipher.read(&mut output, 100, &mut source) {
            // SAFETY: it has written these bytes.
            Ok(bytes) => plain.extend(unsafe { output[..bytes].assume_init_ref() }),
            Err(cause) => return (plain, cause),
        }
    }
}

/// `data` is no handshake. And of genuine records that it has changed, only those before the first change are read.
#[cfg(feature = "encryption")]
pub fn encryption(data: &[u8]) {
    assert!(respond(&[7; 32], data).is_none());
    assert!(Initiator::new(&[7; 32]).unwrap().0.finish(data).is_none());
    let Some((&[length, step], changes)) = data.split_first_chunk() else { return };
    let ([mut sender, mut receiver], plain) = (ciphers(), vec![1; usize::from(length) + 1]);
    let record = sender.encrypt(&plain);
    let mut stream = [record.clone(), sender.encrypt(&plain), sender.encrypt(&plain)].concat();
    let genuine = changes.iter().position(|&change| change != 0).map_or(3, |at| (at / record.len()).min(3));
    stream.resize(stream.len().max(changes.len()), 0);
    stream.iter_mut().zip(changes).for_each(|(byte, change)| *byte ^= change);
    assert_eq!(decrypt_all(&mut receiver, &stream, usize::from(step) + 1).0, plain.repeat(genuine));
}

#[cfg(test)]
mod tests {
    use oxccl_backend::transport::Fault;

    use super::*;

    /// A piece's sequence number, the length of its message, and its own offset and length.
    type Piece = [u32; 4];

    /// The outcomes of the receives, as one letter each: received, lost or unexpected.
    fn outcomes(pieces: &[Piece], missing: usize) -> String {
        let encode = |channel: ChannelId| {
            let piece = |piece: &Piece| {
                let payload = vec![1; piece[3].min(100) as usize];
                [bytemuck::bytes_of(&[channel, 0]), bytemuck::bytes_of(piece), &payload].concat()
            };
            let bytes: Vec<_> = pieces.iter().flat_map(piece).collect();
            bytes[..bytes.len() - missing].to_vec()
        };
        let letter = |completion: &Completion| match completion.outcome {
            Ok(()) => 'r',
            Err(Fault::Lost(_)) => 'l',
            Err(Fault::Unexpected) => 'u',
        };
        session(false, false, &encode).iter().map(letter).collect()
    }

    #[test]
    fn pieces_may_come_in_any_order() {
        assert_eq!(outcomes(&[[3, 100, 60, 40], [2, 9, 0, 9], [1, 0, 0, 0], [3, 100, 0, 60]], 0), "rrrl");
    }

    #[test]
    fn a_connection_that_ends_inside_a_piece_is_a_loss() {
        (1..41).for_each(|missing| assert_eq!(outcomes(&[[1, 0, 0, 0], [2, 9, 0, 9]], missing), "rlll"));
    }

    #[test]
    fn a_piece_that_does_not_fit_ends_the_receives() {
        assert_eq!(outcomes(&[[1, 0, 0, 0], [2, 10, 0, 10]], 0), "ruuu");
        for bad in [
            [2, 9, 1, 9],
            [2, u32::MAX, 0, 9],
            [2, 9, u32::MAX, 9],
            [2, 9, 0, u32::MAX],
            [0, 9, 0, 9],
            [99_999, 9, 0, 9],
        ] {
            assert_eq!(outcomes(&[[1, 0, 0, 0], bad, [2, 9, 0, 9]], 0), "rlll", "{bad:?}");
        }
        assert_eq!(outcomes(&[[2, 9, 0, 5], [2, 9, 0, 5], [1, 0, 0, 0]], 0), "llll");
    }

    #[test]
    fn a_bad_control_frame_ends_the_session() {
        for header in [[u32::MAX, 0, 0, 0, 0, 0], [4, u32::MAX, 0, 0, 0, 0]] {
            assert!(
                session(false, true, &|_| bytemuck::bytes_of(&header).into())
                    .iter()
                    .all(|end| end.outcome.is_err())
            );
        }
    }
}
