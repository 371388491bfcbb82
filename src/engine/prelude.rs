//! The small exchanges that come before a call whose plan depends on what only other ranks know.
//!
//! A collective has a [survey](Survey). If that finds every rank on a device, they then list their
//! buffers, map each other's, and vote on whether all could. If they are on one chip, only the agent maps.
//! On a lane, a sender lists its buffer unasked,
//! and the receiver gives a verdict.

use std::time::Duration;

use bytemuck::Zeroable;
use oxccl_backend::Result;

use super::devices::{Borrowed, Listed, Listing};
use super::executor::Executor;
use super::loans::{AS_LISTED, LISTING};
use super::program::Program;
use super::survey::Survey;
use super::{Channel, Context};
use crate::algorithms::{AGENT, Kind, Route};
use crate::buffer::Span;
use crate::call::{Call, Signature};
use crate::log::{Level, log};

/// Fetching a descriptor blocks the engine. If it takes longer, an ordinary wait can say why.
const FETCH_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Default)]
enum Stage {
    #[default]
    Survey,
    Listings,
    Votes,
    /// A lane's listing, and then the verdict.
    Proposal,
}

/// The bits of a vote or a verdict.
const HAS_MAPPED: u8 = 1;
const IS_UNPROTECTED: u8 = 2;

#[derive(Default)]
pub(super) struct Prelude {
    /// While an exchange is under way: its call, which borrows from here.
    pub call: Option<Call>,
    stage: Stage,
    survey: Survey,
    /// What the survey found worth trying.
    route: Route,
    /// By rank: the input and the output. A lane has one rank.
    listings: Vec<[Listing; 2]>,
    /// By rank, likewise. It is empty unless the call's buffers are mapped.
    votes: Vec<u8>,
    listed: Vec<Listed>,
    borrowed: Vec<Borrowed>,
}

/// What the exchanges of a call work on.
pub(super) struct Scene<'a> {
    pub call: &'a Call,
    pub program: &'a mut Program,
    pub executor: &'a mut Executor,
    pub context: &'a mut Context,
}

impl Prelude {
    #[cold]
    pub fn begin_survey(&mut self, scene: Scene<'_>) {
        let Scene { call, ref context, .. } = scene;
        call.describe(&mut scene.program.task);
        let overwrites_input = call.in_place && call.kind == Kind::AllToAll;
        let loan = if overwrites_input { 0 } else { context.loans.offer_anywhere(call) };
        let survey = self.survey.ask(call, &scene.program.task, loan, &context.devices.sharing);
        self.begin(Stage::Survey, survey, scene);
    }

    /// On the sender, which proposes, or on a receiver that has seen the proposal's header.
    #[cold]
    pub fn begin_proposal(&mut self, mut scene: Scene<'_>) {
        self.route = Route::Mapped;
        let listings = self.list(&mut scene, 0, 1);
        let (call, none) = (scene.call, Span::EMPTY);
        let (input, output) = if call.kind == Kind::Send { (listings, none) } else { (none, listings) };
        let executor =
            self.begin(Stage::Proposal, call.preliminary(call.kind, listings.bytes, input, output), scene);
        executor.stamp.loan = LISTING;
    }

    fn begin<'a>(&mut self, stage: Stage, call: Call, scene: Scene<'a>) -> &'a mut Executor {
        self.stage = stage;
        let call = self.call.insert(call);
        scene.program.load(call, Signature::of(call), scene.executor, scene.context);
        scene.executor
    }

    /// Puts this rank's listings at `index` of `ranks`, and says where they all are.
    fn list(&mut self, scene: &mut Scene<'_>, index: usize, ranks: usize) -> Span {
        self.listings.clear();
        self.listings.resize(ranks, Zeroable::zeroed());
        let call = scene.call;
        let buffers = match self.route {
            Route::Delegated if index == AGENT => [Span::EMPTY; 2],
            Route::Delegated => [call.input, call.output],
            // Only the results of an all-reduce are read by peers.
            _ => [call.input, if call.kind == Kind::AllReduce { call.output } else { Span::EMPTY }],
        };
        if let Some(device) = call.device() {
            for (listing, buffer) in self.listings[index].iter_mut().zip(buffers) {
                let listed = scene.context.devices.sharing.list(device, buffer);
                *listing = listed.listing;
                self.listed.push(listed);
            }
        }
        Span::of(&raw mut self.listings[..])
    }

    /// Maps what the others have listed, and returns this rank's vote.
    fn borrow(&mut self, scene: &mut Scene<'_>) -> u8 {
        let (channel, Context { devices, segment, .. }) = (scene.executor.channel, &mut *scene.context);
        let Some(device) = scene.call.device().filter(|_| devices.sharing.is_allowed()) else { return 0 };
        let ranks = channel.ranks(segment);
        let (mut vote, maps) = (HAS_MAPPED, self.route != Route::Delegated || segment.rank() == AGENT);
        for rank in channel.peers(segment, ranks.clone()) {
            let mut addresses = [std::ptr::null_mut(); 2];
            for (address, listing) in
                addresses.iter_mut().zip(&self.listings[rank - ranks.start]).filter(|_| maps)
            {
                let borrowed = devices.sharing.borrow(device, listing, (rank, rank), segment, FETCH_PATIENCE);
                let explain =
                    |cause: &_| log!(Level::Info, "a buffer of rank {rank} is staged this time: {cause}");
                let Ok(Some(borrowed)) = borrowed.inspect_err(explain) else { return 0 };
                *address = borrowed.address;
                vote |= if borrowed.is_unprotected { IS_UNPROTECTED } else { 0 };
                self.borrowed.push(borrowed);
            }
            scene.executor.mailboxes.note_mapping(rank, addresses);
        }
        vote
    }

    /// After an exchange: loads the next, or else the call's own program. Returns false if it is to be
    /// tried again.
    #[cold]
    pub fn go_on(&mut self, mut scene: Scene<'_>) -> Result<bool> {
        let (call, rank, size) = (scene.call, scene.context.rank, scene.context.size);
        let own_block = |all: Span| {
            let bytes = all.bytes / size;
            let own = Span { address: all.address.wrapping_add(rank * bytes), bytes };
            Call { in_place: true, ..call.preliminary(Kind::AllGather, bytes, own, all) }
        };
        let calls = scene.executor.stamp.digest;
        match (self.stage, scene.executor.channel) {
            (Stage::Listings, _) => {
                let vote = self.borrow(&mut scene);
                self.votes.resize(size, vote);
                let votes = own_block(Span::of(&raw mut self.votes[..]));
                self.begin(Stage::Votes, votes, scene);
                return Ok(true);
            }
            (Stage::Proposal, Channel::From(_)) => {
                let vote = self.borrow(&mut scene);
                scene.executor.mailboxes.give_verdict(calls, vote);
                self.votes.push(vote);
            }
            (Stage::Proposal, _) => match scene.executor.mailboxes.await_verdict(calls, scene.context) {
                Some(verdict) => self.votes.push(verdict),
                None => return Ok(false),
            },
            (Stage::Survey | Stage::Votes, _) => {}
        }

        let task = &mut scene.program.task;
        call.describe(task);
        let is_mapped = self.votes.iter().all(|vote| vote & HAS_MAPPED != 0);
        if let Stage::Proposal = self.stage {
            task.route = if is_mapped { Route::Mapped } else { Route::Staged };
        } else {
            self.survey.conclude(call, task)?;
            scene.executor.mailboxes.has_met_device |= task.route == Route::Bulk || task.route.is_mapped();
            if matches!(self.stage, Stage::Survey) && task.route.is_mapped() {
                self.route = task.route;
                let listings = own_block(self.list(&mut scene, rank, size));
                self.begin(Stage::Listings, listings, scene);
                return Ok(true);
            }
            if !is_mapped {
                task.route = Route::Bulk;
            }
        }
        let loan = match task.route {
            Route::Mapped | Route::Delegated => AS_LISTED,
            Route::Lent => self.survey.loan,
            Route::Staged | Route::Bulk => scene.context.loans.offer(call),
        };
        if !is_mapped {
            self.votes.clear();
        }
        self.call = None;
        scene.program.load_task(call, loan, scene.executor, scene.context);
        Ok(true)
    }

    /// The ranks of the channel, by index, that may be reading this rank's buffers at their own addresses.
    pub fn unprotected_readers(&self) -> impl Iterator<Item = usize> {
        (0..self.votes.len()).filter(|&index| self.call.is_none() && self.votes[index] & IS_UNPROTECTED != 0)
    }

    /// Once the device is idle.
    pub fn end(&mut self) {
        self.votes.clear();
        self.listed.clear();
        self.borrowed.clear();
    }
}
