//! What each call must leave in an output. It shares no arithmetic with the algorithms.

use super::case::{Case, Placement};
use super::content::{Content, Run, Term};
use crate::plan::Kind;

/// The whole output of one actor, in order, if `case` is the numbered call.
pub fn output(case: &Case, (rank, kind): (usize, Kind), call: usize) -> Vec<Run> {
    let width = case.data_type.size();
    let run = |sender, origin, term| Run {
        bytes: case.count(sender, rank) * width,
        content: Content::Data { call, origin, term },
    };
    let dealt_at = |sender| (0..rank).map(|before| case.count(sender, before) * width).sum();
    let whole = |sender| run(sender, 0, Term::Input(sender));
    let dealt = |sender| run(sender, dealt_at(sender), Term::Input(sender));
    let reduced = |origin| run(rank, origin, Term::Reduction((0..case.size).map(Term::Input).collect()));
    match kind {
        Kind::Barrier | Kind::Send => vec![],
        Kind::Reduce | Kind::Gather if rank != case.root => vec![],
        Kind::Broadcast if case.placements[rank] == Placement::NoOutput => vec![],
        Kind::AllReduce | Kind::Reduce => vec![reduced(0)],
        Kind::ReduceScatter => vec![reduced(dealt_at(rank))],
        Kind::AllGather | Kind::Gather => (0..case.size).map(whole).collect(),
        Kind::Broadcast | Kind::Recv => vec![whole(case.root)],
        Kind::Scatter => vec![dealt(case.root)],
        Kind::AllToAll => (0..case.size).map(dealt).collect(),
    }
}

/// Whether the actor must hear from all the others before it returns, even if it gets no bytes. That
/// is the whole of a barrier, and in other calls it is how a disagreement is found.
pub fn must_hear_all(case: &Case, (rank, kind): (usize, Kind)) -> bool {
    match kind {
        Kind::Send => false,
        Kind::Reduce | Kind::Gather => rank == case.root,
        Kind::Broadcast | Kind::Scatter => rank != case.root,
        _ => true,
    }
}
