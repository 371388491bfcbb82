//! Starts steps in order, and lets those that touch different bytes overlap.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use oxccl_backend::Result;
use oxccl_cpu::Cpu;

use super::job::{Job, Operand};
use super::plan::Planner;
use super::step::{Footprint, Step, Transfer};
use super::{Arithmetic, Command, Driver, Engine, Engines, Event};

/// The most commands in flight. A finished command's event is kept for as many more, which may have waited
/// for it.
const WINDOW: usize = Event::MAX_LIVE / 2;

/// After this long, a call starts no more steps and leaves them to the next.
const TIME_SLICE: Duration = Duration::from_micros(500);

const GROUP_SIZE: usize = 256;

/// A command whose event has not been released.
struct Submitted {
    job: u64,
    engine: Engine,
    event: Event,
    footprint: Footprint,
    /// How many commands later the last one that waits for it comes.
    last_waiter: usize,
}

pub struct Scheduler {
    engines: Box<dyn Engines>,
    planner: Planner,
    cpu: Cpu,
    /// How many jobs have been given, which is the number of the next.
    given: u64,
    /// The latest jobs. The first has steps that have not started, and the others have not been touched.
    backlog: VecDeque<Job>,
    /// The first job's next steps.
    steps: VecDeque<Step>,
    submitted: VecDeque<Submitted>,
    /// How many of `submitted`, from the front, are known to have finished.
    finished: usize,
    /// The lists of finished jobs, so that a warm call allocates nothing.
    spare_lists: Vec<Vec<Operand>>,
}

// SAFETY: the jobs' addresses are valid on any thread until their work has finished.
unsafe impl Send for Scheduler {}

impl Scheduler {
    pub fn new(driver: &dyn Driver, arithmetic: Arithmetic) -> Result<Self> {
        Ok(Self {
            engines: driver.start(arithmetic)?,
            planner: Planner::new(driver, arithmetic)?,
            cpu: Cpu::new(None),
            given: 0,
            backlog: VecDeque::new(),
            steps: VecDeque::new(),
            submitted: VecDeque::new(),
            finished: 0,
            spare_lists: Vec::new(),
        })
    }

    /// An empty list for the sources of a job.
    pub fn spare_list(&mut self) -> Vec<Operand> {
        self.spare_lists.pop().unwrap_or_default()
    }

    /// # Safety
    /// The job's memory stays valid until it has finished, or until this is dropped.
    pub unsafe fn push(&mut self, job: Job) {
        self.backlog.push_back(job);
        self.given += 1;
    }

    pub fn jobs_given(&self) -> u64 {
        self.given
    }

    /// How many jobs are known to have finished, with none missing before them.
    pub fn jobs_finished(&self) -> u64 {
        self.submitted.get(self.finished).map_or(self.current_job(), |command| command.job)
    }

    fn current_job(&self) -> u64 {
        self.given - self.backlog.len() as u64
    }

    /// Notes what has finished, and starts what can start.
    pub fn advance(&mut self) -> Result<()> {
        self.retire()?;
        if self.backlog.is_empty() {
            return Ok(());
        }
        let start = Instant::now();
        while self.start_step()? && start.elapsed() < TIME_SLICE {}
        Ok(())
    }

    fn retire(&mut self) -> Result<()> {
        while let Some(command) = self.submitted.get(self.finished)
            // SAFETY: an event is released only as it leaves `submitted`.
            && unsafe { self.engines.has_finished(command.event) }?
        {
            self.finished += 1;
        }
        while let Some(command) = self.submitted.pop_front_if(|command| command.last_waiter < self.finished) {
            // SAFETY: its last waiter has finished, and so has all before that.
            unsafe { self.engines.release(command.event) };
            self.finished -= 1;
        }
        Ok(())
    }

    /// Starts the next step, if there is one and it can start.
    fn start_step(&mut self) -> Result<bool> {
        let number = self.current_job();
        let Some(job) = self.backlog.front_mut() else { return Ok(false) };
        if self.steps.is_empty() {
            self.planner.plan(job, &mut self.steps);
        }
        let step = &self.steps[0];
        let footprint = Footprint::of(step);

        // An engine keeps its order, so only the last conflict on each counts.
        let mut conflicts = [None; Engine::ALL.len()];
        for (index, command) in self.submitted.iter().enumerate().skip(self.finished) {
            if command.footprint.conflicts_with(&footprint) {
                if step.waits_on_host_for(&command.footprint) {
                    return Ok(false);
                }
                conflicts[command.engine as usize] = Some(index);
            }
        }

        if let Some(engine) = step.engine() {
            if self.submitted.len() - self.finished == WINDOW {
                return Ok(false);
            }
            conflicts[engine as usize] = None;
            let event = self.submit(engine, conflicts)?;
            self.submitted.push_back(Submitted { job: number, engine, event, footprint, last_waiter: 0 });
        } else if let Step::OnHost(step) = step {
            // SAFETY: `push` vouches for the memory, and no command under way conflicts.
            unsafe { step.run(&self.cpu)? };
        }
        self.pop_step();
        Ok(true)
    }

    /// Submits the next step to `engine`, after the commands at those indices in `submitted`.
    fn submit(&mut self, engine: Engine, conflicts: [Option<usize>; Engine::ALL.len()]) -> Result<Event> {
        let (mut after, mut waits) = ([Event(0); Engine::ALL.len()], 0);
        for index in conflicts.into_iter().flatten() {
            self.submitted[index].last_waiter = self.submitted.len() - index;
            after[waits] = self.submitted[index].event;
            waits += 1;
        }
        let group_size = self.engines.max_group_size().min(GROUP_SIZE);
        // SAFETY: `push` vouches for the job's memory, and the bounce memory outlives every command.
        let mut submit =
            |command: Command<'_>| unsafe { self.engines.submit(engine, command, &after[..waits]) };
        match self.steps[0] {
            Step::Transfer { transfer: Transfer { source, destination, bytes }, .. } => {
                submit(Command::Copy { source, destination, bytes })
            }
            Step::Launch(ref pass) => pass.launch(group_size, |launch| submit(Command::Launch(launch))),
            Step::OnHost(_) => unreachable!("no engine does the host's steps"),
        }
    }

    fn pop_step(&mut self) {
        self.steps.pop_front();
        if self.steps.is_empty()
            && let Some(Job { mut sources, .. }) = self.backlog.pop_front_if(|job| job.count == 0)
        {
            sources.clear();
            self.spare_lists.push(sources);
        }
    }
}

impl Drop for Scheduler {
    fn drop(&mut self) {
        self.engines.drain();
        for command in self.submitted.drain(..) {
            // SAFETY: the engines are idle.
            unsafe { self.engines.release(command.event) };
        }
    }
}
