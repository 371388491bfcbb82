//! The side of every rank but 0.

use std::net::IpAddr;
use std::time::Duration;

use oxccl_backend::{Error, Result};

use super::connector::Connector;
use super::discovery::Discovery;
use super::link::{Link, PollSet, Tag};
use super::listener::{Listener, Request};
use super::root::Placement;
use super::tree::{self, FAN_OUT, GRACE, MAX_STAR, Peer, Side, Start, Tree};
use super::{Participant, address_server, network};
use crate::bootstrap::id::{Addresses, RootLocation, needs_secret};
use crate::config::deadline::Deadline;

/// How long a rank that is refused for want of a secret tries to let rank 0 know.
const TO_TELL_THE_ROOT: Duration = Duration::from_secs(1);

/// Returns once all ranks have come. The start message has this rank's own address.
pub(super) fn enter(participant: Participant<'_>) -> Result<(Tree, Start)> {
    let mut tree = Tree::new(participant);
    let start = join_tree(participant, &mut tree).inspect_err(|error| tree.report(error))?;
    if let RootLocation::AskMaker(_) = participant.id.root_location {
        address_server::retire(participant.id);
    }
    Ok((tree, start))
}

fn join_tree(participant: Participant<'_>, tree: &mut Tree) -> Result<Start> {
    let (listener, advertised) = open_listener(participant)?;
    let root = Connector::new(participant, 0, network::socket_name(participant.id, 0), advertised.to_bytes());
    let (link, answer) = find(participant, 0, root, Discovery::to_root(participant), tree)?;
    let own_ip = link.external_ip();
    tree.parent = Some(Peer::new(0, link));

    let (placement, advertised) =
        answer.split_at_checked(size_of::<Placement>()).ok_or_else(|| tree::out_of_step(0))?;
    let Placement { place, parent } = bytemuck::pod_read_unaligned(placement);
    tree.place = place as usize;
    let listener = listener.filter(|_| tree::has_children(tree.place, participant.size));
    if parent != 0 {
        move_to(
            participant,
            parent as usize,
            &Addresses::from_bytes(advertised).ok_or_else(|| tree::out_of_step(0))?,
            tree,
        )?;
    }
    if let Some(listener) = listener {
        adopt_children(participant, listener, tree)?;
    }
    let start = tree.hear_parent(Tag::Data, size_of::<Start>())?;
    tree.send(Side::Children, &start)?;
    let start: Start = bytemuck::pod_read_unaligned(&start);
    Ok(own_ip.map_or(start, |ip| Start::new(start.nonce, ip)))
}

/// In a large job, any client may be given children.
fn open_listener(participant: Participant<'_>) -> Result<(Option<Listener>, Addresses)> {
    let Participant { id, rank, size, settings, .. } = participant;
    if size <= MAX_STAR {
        return Ok(Default::default());
    }
    let is_loopback =
        |host: &str| host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    let (mut listeners, advertised) = match &id.root_location {
        RootLocation::Local => Default::default(),
        RootLocation::At { host, .. } if participant.is_one_user || is_loopback(host) => Default::default(),
        _ => network::try_listen(settings),
    };
    // If the name is taken this rank is a duplicate, which the root will tell all.
    if rank != 0 {
        listeners.extend(network::listen_locally(&network::socket_name(id, rank))?);
    }
    Ok((Some(Listener::of_rank(participant, listeners)), advertised))
}

/// Exchanges the root for another parent.
fn move_to(
    participant: Participant<'_>,
    parent: usize,
    advertised: &Addresses,
    tree: &mut Tree,
) -> Result<()> {
    let mut connector =
        Connector::new(participant, parent as u64, network::socket_name(participant.id, parent), Vec::new());
    connector.add_addresses(advertised);
    let (link, _) = find(participant, parent, connector, Discovery::confirmed(participant), tree)?;
    if let Some(root) = tree.parent.replace(Peer::new(parent, link)) {
        root.link.tell(Tag::Ready, &[]);
    }
    Ok(())
}

/// Waits for the answer of rank `callee`.
fn find(
    participant: Participant<'_>,
    callee: usize,
    mut connector: Connector,
    mut discovery: Discovery<'_>,
    tree: &mut Tree,
) -> Result<(Link, Vec<u8>)> {
    let deadline = participant.deadline;
    loop {
        if let Some(answer) = connector.poll()? {
            return Ok(answer);
        }
        tree.check_abort()?;
        discovery.poll(&mut connector)?;
        if connector.lacks_secret() && deadline.elapsed() >= TO_TELL_THE_ROOT.min(deadline.timeout()) {
            return Err(needs_secret());
        }
        let diagnosis =
            || discovery.diagnosis(&connector).map(|diagnosis| format!("; {diagnosis}")).unwrap_or_default();
        let explain = |error: Error| Error::new(error.kind(), format!("{error}{}", diagnosis()));
        let is_lost = connector.has_gone() || discovery.are_confirmed() && connector.has_failed_everywhere();
        if tree.parent.is_some() {
            // The root may know better: the parent may have left on an error that is on its way here.
            if is_lost {
                tree.linger(Deadline::after(4 * GRACE), 0)?;
            }
            tree.has_heard(Side::Parent, 0)?;
        }
        if is_lost {
            return Err(if connector.has_gone() { tree::lost(callee) } else { explain(tree::lost(callee)) });
        }
        deadline.check(callee).map_err(explain)?;
        if tree.long_wait.is_due(deadline) {
            tree.long_wait.warn(&format!("rank {callee}{}", diagnosis()));
        }
        let mut watch = PollSet::until(deadline);
        connector.watch(&mut watch);
        discovery.watch(&mut watch);
        tree.watch(&mut watch);
        watch.sleep();
    }
}

/// Lets in those whom the root sends, until the start message has come.
fn adopt_children(participant: Participant<'_>, mut listener: Listener, tree: &mut Tree) -> Result<()> {
    while !tree.has_heard(Side::Parent, size_of::<Start>())? {
        for Request { link, hello, .. } in listener.answer(&|name| participant.secret_for(name))? {
            if tree.children.len() == FAN_OUT {
                return Err(tree::out_of_step(hello.rank as usize));
            }
            link.tell(Tag::Handshake, &[]);
            tree.children.push(Peer::new(hello.rank as usize, link));
        }
        let mut watch = PollSet::until(participant.deadline);
        listener.watch(&mut watch);
        tree.watch(&mut watch);
        watch.sleep();
    }
    Ok(())
}
