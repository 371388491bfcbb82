//! The side of every rank but 0.

use std::net::IpAddr;
use std::time::Duration;

use oxccl_backend::{Error, Result};

use super::directions::Directions;
use super::door::{Door, Visitor};
use super::hub::Placement;
use super::link::{Link, Tag, Watch};
use super::search::Search;
use super::tree::{self, FAN_OUT, GRACE, MAX_STAR, Peer, Side, Tree, Welcome};
use super::{Meeting, network, porter};
use crate::bootstrap::id::{Reach, Venue, needs_secret};
use crate::config::deadline::Deadline;

/// How long a rank that is refused for want of a secret tries to let rank 0 know.
const TO_TELL_THE_HUB: Duration = Duration::from_secs(1);

/// Returns once all ranks have come. The welcome has this rank's own address.
pub(super) fn enter(meeting: Meeting<'_>) -> Result<(Tree, Welcome)> {
    let mut tree = Tree::new(meeting);
    let welcome = take_part(meeting, &mut tree).inspect_err(|error| tree.report(error))?;
    if let Venue::AskMaker(_) = meeting.id.venue {
        porter::retire(meeting.id);
    }
    Ok((tree, welcome))
}

fn take_part(meeting: Meeting<'_>, tree: &mut Tree) -> Result<Welcome> {
    let (door, reach) = open_door(meeting)?;
    let hub = Search::new(meeting, 0, network::socket_name(meeting.id, 0), reach.to_bytes());
    let (link, answer) = find(meeting, 0, hub, Directions::to_hub(meeting), tree)?;
    let own_ip = link.outward_ip();
    tree.parent = Some(Peer::new(0, link));

    let (placement, reach) =
        answer.split_at_checked(size_of::<Placement>()).ok_or_else(|| tree::out_of_step(0))?;
    let Placement { place, parent } = bytemuck::pod_read_unaligned(placement);
    tree.place = place as usize;
    let door = door.filter(|_| tree::has_children(tree.place, meeting.size));
    if parent != 0 {
        move_to(
            meeting,
            parent as usize,
            &Reach::from_bytes(reach).ok_or_else(|| tree::out_of_step(0))?,
            tree,
        )?;
    }
    if let Some(door) = door {
        adopt_children(meeting, door, tree)?;
    }
    let welcome = tree.hear_parent(Tag::Data, size_of::<Welcome>())?;
    tree.send(Side::Children, &welcome)?;
    let welcome: Welcome = bytemuck::pod_read_unaligned(&welcome);
    Ok(own_ip.map_or(welcome, |ip| Welcome::new(welcome.nonce, ip)))
}

/// In a large job, any guest may be given children.
fn open_door(meeting: Meeting<'_>) -> Result<(Option<Door>, Reach)> {
    let Meeting { id, rank, size, settings, .. } = meeting;
    if size <= MAX_STAR {
        return Ok(Default::default());
    }
    let is_loopback =
        |host: &str| host == "localhost" || host.parse().is_ok_and(|ip: IpAddr| ip.is_loopback());
    let (mut listeners, reach) = match &id.venue {
        Venue::Local => Default::default(),
        Venue::At { host, .. } if meeting.is_one_user || is_loopback(host) => Default::default(),
        _ => network::try_listen(settings),
    };
    // If the name is taken this rank is a duplicate, which the hub will tell all.
    if rank != 0 {
        listeners.extend(network::listen_locally(&network::socket_name(id, rank))?);
    }
    Ok((Some(Door::of_rank(meeting, listeners)), reach))
}

/// Exchanges the hub for another parent.
fn move_to(meeting: Meeting<'_>, parent: usize, reach: &Reach, tree: &mut Tree) -> Result<()> {
    let mut search =
        Search::new(meeting, parent as u64, network::socket_name(meeting.id, parent), Vec::new());
    search.add_reach(reach);
    let (link, _) = find(meeting, parent, search, Directions::confirmed(meeting), tree)?;
    if let Some(hub) = tree.parent.replace(Peer::new(parent, link)) {
        hub.link.tell(Tag::Ready, &[]);
    }
    Ok(())
}

/// Waits for the answer of rank `callee`.
fn find(
    meeting: Meeting<'_>,
    callee: usize,
    mut search: Search,
    mut directions: Directions<'_>,
    tree: &mut Tree,
) -> Result<(Link, Vec<u8>)> {
    let deadline = meeting.deadline;
    loop {
        if let Some(answer) = search.poll()? {
            return Ok(answer);
        }
        tree.check_abort()?;
        directions.poll(&mut search)?;
        if search.lacks_secret() && deadline.elapsed() >= TO_TELL_THE_HUB.min(deadline.timeout()) {
            return Err(needs_secret());
        }
        let trouble =
            || directions.trouble(&search).map(|trouble| format!("; {trouble}")).unwrap_or_default();
        let explain = |error: Error| Error::new(error.kind(), format!("{error}{}", trouble()));
        let is_lost = search.has_gone() || directions.are_confirmed() && search.is_hopeless();
        if tree.parent.is_some() {
            // The hub may know better: the parent may have left on an error that is on its way here.
            if is_lost {
                tree.linger(Deadline::after(4 * GRACE), 0)?;
            }
            tree.has_heard(Side::Parent, 0)?;
        }
        if is_lost {
            return Err(if search.has_gone() { tree::lost(callee) } else { explain(tree::lost(callee)) });
        }
        deadline.check(callee).map_err(explain)?;
        if tree.long_wait.is_due(deadline) {
            tree.long_wait.warn(&format!("rank {callee}{}", trouble()));
        }
        let mut watch = Watch::until(deadline);
        search.watch(&mut watch);
        directions.watch(&mut watch);
        tree.watch(&mut watch);
        watch.sleep();
    }
}

/// Lets in those whom the hub sends, until the welcome has come.
fn adopt_children(meeting: Meeting<'_>, mut door: Door, tree: &mut Tree) -> Result<()> {
    while !tree.has_heard(Side::Parent, size_of::<Welcome>())? {
        for Visitor { link, hello, .. } in door.answer(&|name| meeting.secret_for(name))? {
            if tree.children.len() == FAN_OUT {
                return Err(tree::out_of_step(hello.rank as usize));
            }
            link.tell(Tag::Handshake, &[]);
            tree.children.push(Peer::new(hello.rank as usize, link));
        }
        let mut watch = Watch::until(meeting.deadline);
        door.watch(&mut watch);
        tree.watch(&mut watch);
        watch.sleep();
    }
    Ok(())
}
