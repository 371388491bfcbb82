//! Reduce-scatter on a circulant graph, and all-gather as its reverse: log rounds and the least volume,
//! for any number of hosts. After Träff, "Optimal, Non-pipelined Reduce-scatter and Allreduce
//! Algorithms" (2024).
//!
//! Each host holds one unit for every host, starting with its own. In a round it passes the far half
//! of its units on, and folds what it gets into the near half. The first ranks of the hosts form one
//! such circle, or rail, the second ranks another, and so on; the others hand their data to those.

use super::chunk::Chunk;
use super::cost::{self, LOCAL_MESSAGE, MESSAGE};
use super::shares::{Share, Shares};
use super::{Phased, Script, Shape, staged_fold};
use crate::plan::{Hosts, Kind, Operand, Task, Topology};

pub(super) struct Circulant;

/// How many shares of one host a rail carries. Units are padded to that.
fn shares_a_unit(task: &Task, hosts: &Hosts) -> usize {
    Shares::owners_a_host(task, hosts).div_ceil(hosts.smallest)
}

/// The workspace, in rows of one unit for each host: the partials, those that come in, the results,
/// each member's operands, and converted or packed inputs on their way to the rails. A packed
/// all-gather has the other rails' results in place of operands.
const PARTIALS: usize = 0;
const INCOMING: usize = 1;
const RESULTS: usize = 2;
const OPERANDS: usize = 3;

/// The variants. Blocks lie apart in the caller's buffer, so inside a host each takes a message, unless
/// they are packed into whole rows.
const LOOSE: usize = 0;
const PACKED: usize = 1;

/// The work of a copy, however short.
const COPY: usize = LOCAL_MESSAGE / 8;

fn rounds(hosts: &Hosts) -> usize {
    hosts.count().next_power_of_two().ilog2() as usize
}

fn shape_with(variant: usize, task: &Task, topology: &Topology, wide: bool) -> Option<(Shape, usize)> {
    let (hosts, packs) = (&topology.hosts, variant == PACKED);
    let spare_rows = if packs || wide && task.partial().widens { hosts.smallest } else { 0 };
    let operand_rows = if task.kind.reduces() { hosts.largest } else { 0 };
    let rows = OPERANDS + if hosts.largest > 1 { operand_rows + spare_rows } else { 0 };
    let shares = hosts.count() * shares_a_unit(task, hosts);
    let (piece, chunks) = Shares::cut(task, hosts, topology.workspace / task.grown(rows * shares, wide))?;

    let one_way = |piece: usize| {
        let outside = rounds(hosts) * MESSAGE + hosts.smallest * (shares - shares / hosts.count()) * piece;
        let messages = if packs || Shares::are_slices(task) { 2 } else { shares };
        let inside = (hosts.largest - 1) * (messages * LOCAL_MESSAGE + cost::local(shares * piece));
        let packing = if packs { hosts.smallest * shares * (COPY + cost::memory(piece)) } else { 0 };
        outside + inside + packing + cost::memory(2 * shares * piece)
    };
    let (scatters, gathers) =
        (usize::from(task.kind.reduces()), usize::from(task.kind != Kind::ReduceScatter));
    let work = scatters * one_way(task.grown(piece, wide)) + gathers * one_way(piece);
    let hops = (scatters + gathers) * rounds(hosts);
    let shape = Shape { chunks, phases: hops + 2 + usize::from(packs && gathers > 0), piece, wide, variant };
    Some((shape, cost::pipelined(chunks, work, hops)))
}

impl Phased for Circulant {
    fn name(&self) -> &'static str {
        "circulant"
    }

    fn shape(&self, task: &Task, topology: &Topology) -> Option<(Shape, usize)> {
        let applies =
            matches!(task.kind, Kind::AllReduce | Kind::ReduceScatter | Kind::AllGather) && task.longest > 0;
        let wide = staged_fold(task, topology).filter(|_| applies)?;
        let may_pack = !Shares::are_slices(task) && topology.hosts.largest > 1;
        let variants = LOOSE..=if may_pack { PACKED } else { LOOSE };
        variants.filter_map(|variant| shape_with(variant, task, topology, wide)).min_by_key(|&(_, cost)| cost)
    }

    fn phase(&self, chunk: usize, phase: usize, script: &mut Script<'_>) {
        let (task, hosts, piece) = (script.task, &script.topology.hosts, script.shape.piece);
        let unit = shares_a_unit(task, hosts) * piece;
        let rows = Rows { piece, unit, bytes: script.grown(hosts.count() * unit) };
        let chunk = Chunk::new(chunk, hosts, rows, script);
        let scatter_rounds = if task.kind.reduces() { rounds(hosts) } else { 0 };
        let packs = script.shape.variant == PACKED;
        match phase {
            0 if task.kind.reduces() && packs => chunk.bring_operand_rows(script),
            0 if task.kind.reduces() => chunk.bring_operands(script),
            0 => chunk.bring_blocks(script),
            _ if phase + 1 == script.shape.phases && task.kind == Kind::ReduceScatter => {
                chunk.hand_to_owners(script)
            }
            _ if packs && phase + 1 == script.shape.phases => chunk.unpack(script),
            _ if packs && !task.kind.reduces() && phase > rounds(hosts) => chunk.hand_rows_to_all(script),
            _ if phase + 1 == script.shape.phases => chunk.hand_to_all(script),
            _ if !chunk.is_on_rail() => {}
            _ if phase <= scatter_rounds => chunk.scatter(phase - 1, script),
            _ => chunk.gather(phase - 1 - scatter_rounds, script),
        }
    }
}

/// The length of a share and of a unit, in bytes of elements, and that of a row in the workspace.
struct Rows {
    piece: usize,
    unit: usize,
    bytes: usize,
}

/// A run of shares that lie together both in the caller's buffer and in a row.
#[derive(Clone, Copy)]
struct Run {
    origin: usize,
    offset: usize,
    bytes: usize,
}

/// Offsets and lengths are in bytes of elements.
impl Chunk<'_, Rows> {
    fn is_on_rail(&self) -> bool {
        self.index < self.hosts.smallest
    }

    fn row(&self, row: usize) -> Operand {
        self.start + row * self.layout.bytes
    }

    /// This rail's rank `distance` hosts along the circle.
    fn along(&self, distance: usize) -> usize {
        self.hosts.members((self.host + distance) % self.hosts.count())[self.index]
    }

    /// How many units are left before `round`.
    fn units_before(&self, round: usize) -> usize {
        self.hosts.count().div_ceil(1 << round)
    }

    /// The shares in the unit of `rail` for the host `distance` along: owner, share and offset in a row.
    fn shares_of(&self, rail: usize, distance: usize) -> impl Iterator<Item = (usize, Share, usize)> {
        let members = self.hosts.members((self.host + distance) % self.hosts.count());
        let owners = members
            .iter()
            .skip(rail)
            .step_by(self.hosts.smallest)
            .zip(0..self.layout.unit / self.layout.piece);
        owners.map(move |(&owner, nth)| {
            (owner, self.shares.of(owner), distance * self.layout.unit + nth * self.layout.piece)
        })
    }

    fn for_each_run(&self, rail: usize, visit: &mut dyn FnMut(Run)) {
        if Shares::are_slices(self.task) {
            // A rail's slices lie together, from the first host's to the last one's.
            let onwards = self.hosts.count() - self.host;
            for (first, distance, count) in [(self.host, 0, onwards), (0, onwards, self.host)] {
                let origin = self.shares.of(self.hosts.members(first)[rail]).origin;
                let bytes = (count * self.layout.piece).min(self.task.longest - origin);
                visit(Run { origin, offset: distance * self.layout.piece, bytes });
            }
            return;
        }
        let mut run = Run { origin: 0, offset: 0, bytes: 0 };
        for (_, share, offset) in (0..self.hosts.count()).flat_map(|distance| self.shares_of(rail, distance))
        {
            if (share.origin, offset) == (run.origin + run.bytes, run.offset + run.bytes) {
                run.bytes += share.bytes;
            } else {
                visit(std::mem::replace(&mut run, Run { origin: share.origin, offset, bytes: share.bytes }));
            }
        }
        visit(run);
    }

    fn other_rails(&self) -> impl Iterator<Item = usize> {
        (0..self.hosts.smallest).filter(|&rail| rail != self.index)
    }

    /// The members that this rank serves, if it is on a rail.
    fn served(&self) -> impl Iterator<Item = usize> {
        (0..self.members.len()).filter(|&member| member != self.index && self.is_on_rail())
    }

    fn bring_operands(&self, script: &mut Script<'_>) {
        for rail in self.other_rails() {
            let spare = self.row(OPERANDS + self.hosts.largest + rail);
            self.for_each_run(rail, &mut |run| {
                let operand = script.operand(run.origin, run.bytes, spare + script.grown(run.offset));
                script.send(self.members[rail], operand, script.grown(run.bytes));
            });
        }
        if self.is_on_rail() {
            self.for_each_run(self.index, &mut |run| {
                let (offset, bytes) = (script.grown(run.offset), script.grown(run.bytes));
                for member in self.served() {
                    script.recv(self.members[member], self.row(OPERANDS + member) + offset, bytes);
                }
                script.load(run.origin, run.bytes, self.row(PARTIALS) + offset);
            });
        }
    }

    fn bring_operand_rows(&self, script: &mut Script<'_>) {
        for rail in 0..self.hosts.smallest {
            let row =
                self.row(if rail == self.index { PARTIALS } else { OPERANDS + self.hosts.largest + rail });
            self.for_each_run(rail, &mut |run| {
                script.load(run.origin, run.bytes, row + script.grown(run.offset))
            });
            if rail != self.index {
                script.send(self.members[rail], row, self.layout.bytes);
            }
        }
        for member in self.served() {
            script.recv(self.members[member], self.row(OPERANDS + member), self.layout.bytes);
        }
    }

    fn scatter(&self, round: usize, script: &mut Script<'_>) {
        let (partials, incoming) = (self.row(PARTIALS), self.row(INCOMING));
        let (held, kept) = (self.units_before(round), self.units_before(round + 1));
        if round > 0 {
            script.fold(
                [partials, incoming],
                partials,
                (self.units_before(round - 1) - held) * self.layout.unit,
            );
        } else if self.members.len() > 1 {
            let operand = |member| if member == self.index { partials } else { self.row(OPERANDS + member) };
            script.fold((0..self.members.len()).map(operand), partials, held * self.layout.unit);
        }
        let passed = script.grown((held - kept) * self.layout.unit);
        script.send(self.along(kept), partials + script.grown(kept * self.layout.unit), passed);
        script.recv(self.along(self.hosts.count() - kept), incoming, passed);
    }

    /// Folds in what the last round brought, which finishes this host's unit.
    fn conclude(&self, offset: usize, to: Operand, bytes: usize, script: &mut Script<'_>) {
        let [partial, incoming] = [PARTIALS, INCOMING].map(|row| self.row(row) + script.grown(offset));
        script.conclude([partial, incoming], partial, to, bytes);
    }

    fn hand_to_owners(&self, script: &mut Script<'_>) {
        if !self.is_on_rail() {
            let rail = self.members[self.index % self.hosts.smallest];
            return script.recv(rail, self.shares.own_result(), self.shares.of(self.task.rank).bytes);
        }
        for (owner, share, offset) in self.shares_of(self.index, 0) {
            if owner == self.task.rank {
                self.conclude(offset, self.shares.own_result(), share.bytes, script);
            } else {
                self.conclude(offset, self.row(RESULTS) + offset, share.bytes, script);
                script.send(owner, self.row(RESULTS) + offset, share.bytes);
            }
        }
    }

    fn bring_blocks(&self, script: &mut Script<'_>) {
        if !self.is_on_rail() {
            let rail = self.members[self.index % self.hosts.smallest];
            return script.send(rail, self.shares.own_result(), self.shares.of(self.task.rank).bytes);
        }
        for (owner, share, offset) in self.shares_of(self.index, 0) {
            if owner == self.task.rank {
                script.copy(self.shares.own_result(), self.row(RESULTS) + offset, share.bytes);
            } else {
                script.recv(owner, self.row(RESULTS) + offset, share.bytes);
            }
        }
    }

    fn gather(&self, round: usize, script: &mut Script<'_>) {
        let results = self.row(RESULTS);
        if round == 0 && self.task.kind.reduces() {
            self.conclude(0, results, self.layout.unit, script);
        }
        let mirrored = rounds(self.hosts) - 1 - round;
        let (wanted, held) = (self.units_before(mirrored), self.units_before(mirrored + 1));
        let passed = (wanted - held) * self.layout.unit;
        script.send(self.along(self.hosts.count() - held), results, passed);
        script.recv(self.along(held), results + held * self.layout.unit, passed);
    }

    fn hand_rows_to_all(&self, script: &mut Script<'_>) {
        self.served()
            .for_each(|member| script.send(self.members[member], self.row(RESULTS), self.layout.bytes));
        for rail in self.other_rails() {
            script.recv(self.members[rail], self.row(OPERANDS + rail), self.layout.bytes);
        }
    }

    fn unpack(&self, script: &mut Script<'_>) {
        for rail in 0..self.hosts.smallest {
            let row = self.row(if rail == self.index { RESULTS } else { OPERANDS + rail });
            self.for_each_run(rail, &mut |run| {
                script.copy(row + run.offset, Operand::Output(run.origin), run.bytes)
            });
        }
    }

    fn hand_to_all(&self, script: &mut Script<'_>) {
        if self.is_on_rail() {
            self.for_each_run(self.index, &mut |run| {
                let result = self.row(RESULTS) + run.offset;
                self.served().for_each(|member| script.send(self.members[member], result, run.bytes));
                script.copy(result, Operand::Output(run.origin), run.bytes);
            });
        }
        for rail in self.other_rails() {
            self.for_each_run(rail, &mut |run| {
                script.recv(self.members[rail], Operand::Output(run.origin), run.bytes)
            });
        }
    }
}
