//! Plays the events of the requests' lives in order of time.
//!
//! With one pool, a request goes to a worker, which prefills and decodes it. With two pools, as in
//! SGLang, the worker that will decode the request first reserves its cache. A worker of the
//! prefill pool then prefills the request and sends the cache over. The first token comes when that
//! cache has arrived.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};
use std::ops::{Index, IndexMut};

use super::replica::Replica;
use super::worker::{Completed, Progress, Worker};
use super::{Pool, RequestId, Requests, ServingOutcome};
use crate::float_key::FloatKey;

const EVENTS_BETWEEN_CHECKS: u32 = 4096;

/// What a pool is for. Without a prefill pool, the decoding pool also prefills.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Role {
    Decode,
    Prefill,
}

/// Events at the same time are handled in this order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum ServingEvent {
    Received(RequestId),
    CacheArrived(RequestId),
    StepEnded {
        pool: Role,
        replica: u32,
    },
    /// A worker forms each step while the previous one runs. So a request that comes during a step
    /// is too late for the next step, and joins the queue only once that has begun.
    Queued {
        pool: Role,
        /// The time at which the request came, so that earlier requests are queued first.
        came: FloatKey,
        request: RequestId,
    },
    /// An idle replica starts work, with all the requests that have come by this time.
    Woken {
        pool: Role,
        replica: u32,
    },
}

/// Workers sort by their index within a replica first, so that ties spread requests over the
/// replicas.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct WorkerId {
    index: u32,
    replica: u32,
}

/// A pool with the state of its replicas.
struct RunningPool<'a> {
    progress: Progress<'a>,
    replicas: Vec<Replica>,
    /// The number of unfinished requests of each worker, by replica and then by index.
    loads: Vec<Vec<u32>>,
    /// The workers in order of that number.
    by_load: BTreeSet<(u32, WorkerId)>,
    /// By request: the worker that it was assigned to.
    worker_of: Vec<WorkerId>,
}

impl<'a> RunningPool<'a> {
    fn new(pool: &'a Pool, steps: &'a [u32]) -> Self {
        let replicas = pool.replicas.len();
        let workers = pool.costs.workers;
        let workers_of =
            |replica| (0..workers as u32).map(move |index| WorkerId { index, replica });
        Self {
            progress: Progress::new(pool, steps),
            replicas: (0..replicas).map(|number| Replica::new(number, workers)).collect(),
            loads: vec![vec![0; workers]; replicas],
            by_load: (0..replicas as u32).flat_map(workers_of).map(|id| (0, id)).collect(),
            worker_of: vec![WorkerId::default(); steps.len()],
        }
    }

    fn worker(&mut self, id: WorkerId) -> &mut Worker {
        &mut self.replicas[id.replica as usize].workers[id.index as usize]
    }

    fn worker_and_progress(&mut self, id: WorkerId) -> (&mut Worker, &mut Progress<'a>) {
        (&mut self.replicas[id.replica as usize].workers[id.index as usize], &mut self.progress)
    }

    /// Assigns a request to the worker that has the fewest.
    fn assign(&mut self, request: RequestId) -> WorkerId {
        let &(_, id) = self.by_load.first().expect("a pool has a worker");
        self.change_load(id, 1);
        self.worker_of[request as usize] = id;
        id
    }

    /// Puts a request in the queue of its worker, and returns that worker.
    fn queue(&mut self, request: RequestId) -> WorkerId {
        let id = self.worker_of[request as usize];
        self.worker(id).waiting.push_back(request);
        id
    }

    /// Frees a request's cache on its worker, and returns that worker.
    fn release(&mut self, request: RequestId) -> WorkerId {
        let id = self.worker_of[request as usize];
        self.change_load(id, -1);
        let (worker, progress) = self.worker_and_progress(id);
        worker.release(request, progress);
        id
    }

    fn change_load(&mut self, id: WorkerId, change: i32) {
        let load = &mut self.loads[id.replica as usize][id.index as usize];
        self.by_load.remove(&(*load, id));
        *load = load.wrapping_add_signed(change);
        self.by_load.insert((*load, id));
    }
}

struct Pools<'a> {
    decode: RunningPool<'a>,
    prefill: Option<RunningPool<'a>>,
}

impl<'a> Index<Role> for Pools<'a> {
    type Output = RunningPool<'a>;

    fn index(&self, role: Role) -> &RunningPool<'a> {
        match role {
            Role::Decode => &self.decode,
            Role::Prefill => self.prefill.as_ref().expect("only a prefill pool has its events"),
        }
    }
}

impl<'a> IndexMut<Role> for Pools<'a> {
    fn index_mut(&mut self, role: Role) -> &mut RunningPool<'a> {
        match role {
            Role::Decode => &mut self.decode,
            Role::Prefill => self.prefill.as_mut().expect("only a prefill pool has its events"),
        }
    }
}

struct Scheduler<'a> {
    requests: &'a Requests,
    pools: Pools<'a>,
    /// The future events, in order of time.
    events: BinaryHeap<Reverse<(FloatKey, ServingEvent)>>,
    now: f64,
    /// The number of requests that clients have sent so far.
    sent: usize,
    outcome: ServingOutcome,
}

/// Serves all the requests on a pool, for which a second pool may prefill.
///
/// Returns `None` if `keep_going` returns `false`.
pub fn serve(
    requests: &Requests,
    decode: &Pool,
    prefill: Option<&Pool>,
    mut keep_going: impl FnMut() -> bool,
) -> Option<ServingOutcome> {
    let no_steps = vec![0; requests.steps.len()];
    let pools = Pools {
        decode: RunningPool::new(decode, &requests.steps),
        prefill: prefill.map(|pool| RunningPool::new(pool, &no_steps)),
    };
    let mut scheduler = Scheduler::new(requests, pools);
    while (0..EVENTS_BETWEEN_CHECKS).all(|_| scheduler.handle_next_event()) {
        if !keep_going() {
            return None;
        }
    }
    let Scheduler { mut outcome, pools, .. } = scheduler;
    outcome.replica = pools.decode.worker_of.iter().map(|id| id.replica).collect();
    let both = std::iter::once(&pools.decode).chain(&pools.prefill);
    outcome.usage = both.map(|pool| pool.progress.usage).collect();
    Some(outcome)
}

impl<'a> Scheduler<'a> {
    fn new(requests: &'a Requests, pools: Pools<'a>) -> Self {
        let unknown = vec![f64::NAN; requests.steps.len()];
        let outcome = ServingOutcome {
            arrival: unknown.clone(),
            first_token: unknown.clone(),
            finish: unknown,
            replica: Vec::new(),
            usage: Vec::new(),
        };
        let events = BinaryHeap::new();
        let mut scheduler = Self { requests, pools, events, now: 0.0, sent: 0, outcome };
        for _ in 0..requests.clients.unwrap_or(0).min(requests.steps.len()) {
            scheduler.send_next_request(0.0);
        }
        scheduler
    }

    /// Handles the next event, and returns whether there was one.
    fn handle_next_event(&mut self) -> bool {
        if self.requests.clients.is_none() {
            self.send_due_requests();
        }
        let Some(Reverse((time, event))) = self.events.pop() else { return false };
        let moment = time.value();
        self.now = self.now.max(moment);
        match event {
            ServingEvent::Received(request) => self.receive(request),
            ServingEvent::CacheArrived(request) => {
                let sender = self.pools[Role::Prefill].release(request);
                self.interrupt(Role::Prefill, sender.replica);
                self.start_decoding(request);
                self.interrupt(Role::Decode, self.pools.decode.worker_of[request as usize].replica);
            }
            ServingEvent::Queued { pool, request, .. } => {
                let worker = self.pools[pool].queue(request);
                self.interrupt(pool, worker.replica);
            }
            // A run that was cut short leaves its old end among the events, and that one is
            // ignored.
            ServingEvent::StepEnded { pool, replica } | ServingEvent::Woken { pool, replica } => {
                if self.pools[pool].replicas[replica as usize].busy_until() == Some(moment) {
                    self.end_step(pool, replica);
                }
            }
        }
        true
    }

    /// Adds the open-loop arrivals that are due to the events. Adding them no sooner keeps the heap
    /// small.
    fn send_due_requests(&mut self) {
        while let Some(&arrival) = self.requests.arrival.get(self.sent) {
            let next_event = self.events.peek().map(|Reverse((time, _))| time.value());
            if next_event.is_some_and(|moment| moment < arrival) {
                break;
            }
            self.send_next_request(arrival);
        }
    }

    fn send_next_request(&mut self, moment: f64) {
        let Some(intake) = self.requests.intake.get(self.sent) else { return };
        self.outcome.arrival[self.sent] = moment;
        self.schedule(moment + intake, ServingEvent::Received(self.sent as RequestId));
        self.sent += 1;
    }

    fn receive(&mut self, request: RequestId) {
        if self.has_prefill_pool() {
            self.pools.decode.assign(request);
            let worker = self.pools.decode.queue(request);
            self.hand_to_prefill(worker);
        } else {
            self.request_prefill(Role::Decode, request);
        }
    }

    /// Assigns a request to a worker of this pool for prefill. It joins the queue when the step
    /// under way ends.
    fn request_prefill(&mut self, pool: Role, request: RequestId) {
        let replica = self.pools[pool].assign(request).replica;
        self.cut_short(pool, replica);
        let step_ends = self.pools[pool].replicas[replica as usize].busy_until();
        let queued = ServingEvent::Queued { pool, came: FloatKey::new(self.now), request };
        self.schedule(step_ends.unwrap_or(self.now), queued);
    }

    /// Has the prefill pool start on all the waiting requests for which this decoding worker has
    /// room.
    fn hand_to_prefill(&mut self, id: WorkerId) {
        loop {
            let (worker, progress) = self.pools.decode.worker_and_progress(id);
            let Some(request) = worker.admit(progress) else { break };
            self.request_prefill(Role::Prefill, request);
        }
    }

    fn end_step(&mut self, pool: Role, replica: u32) {
        let running = &mut self.pools[pool];
        let mut done = Completed::default();
        running.replicas[replica as usize].advance(&mut running.progress, &mut done);
        for request in done.requests {
            self.finish(request);
        }
        for request in done.prompts {
            match pool {
                Role::Prefill => self.send_cache(request),
                Role::Decode => self.start_decoding(request),
            }
        }
        let takes_prompts = pool == Role::Prefill || !self.has_prefill_pool();
        let RunningPool { replicas, progress, .. } = &mut self.pools[pool];
        if let Some(end) = replicas[replica as usize].begin(self.now, takes_prompts, progress) {
            self.schedule(end, ServingEvent::StepEnded { pool, replica });
        }
    }

    /// Sends a prefilled cache to the decoding pool. A worker sends its caches one after another,
    /// and their size is that on the receiver's GPUs.
    fn send_cache(&mut self, request: RequestId) {
        let bytes = self.pools.decode.progress.pool.demands.prompt_bytes[request as usize];
        let id = self.pools[Role::Prefill].worker_of[request as usize];
        let (worker, progress) = self.pools[Role::Prefill].worker_and_progress(id);
        let costs = &progress.pool.replicas[id.replica as usize];
        worker.sending_until = worker.sending_until.max(self.now);
        worker.sending_until += bytes as f64 * costs.send_per_byte;
        let arrives = worker.sending_until + costs.send_latency;
        self.schedule(arrives, ServingEvent::CacheArrived(request));
    }

    fn start_decoding(&mut self, request: RequestId) {
        let index = request as usize;
        // A request that was preempted has already had its first token.
        if self.outcome.first_token[index].is_nan() {
            self.outcome.first_token[index] = self.now;
        }
        if self.requests.steps[index] == 0 {
            return self.finish(request);
        }
        let id = self.pools.decode.worker_of[index];
        self.pools.decode.worker(id).ready.push(request);
    }

    fn finish(&mut self, request: RequestId) {
        let finish = &mut self.outcome.finish[request as usize];
        assert!(finish.is_nan(), "request {request} finished twice");
        *finish = self.now;
        let worker = self.pools.decode.release(request);
        if self.has_prefill_pool() {
            self.hand_to_prefill(worker);
        }
        if self.requests.clients.is_some() {
            self.send_next_request(self.now);
        }
    }

    fn has_prefill_pool(&self) -> bool {
        self.pools.prefill.is_some()
    }

    /// Has a replica form its batches again as soon as it can.
    fn interrupt(&mut self, pool: Role, replica: u32) {
        if self.pools[pool].replicas[replica as usize].wake(self.now) {
            self.schedule(self.now, ServingEvent::Woken { pool, replica });
        }
        self.cut_short(pool, replica);
    }

    fn cut_short(&mut self, pool: Role, replica: u32) {
        if let Some(end) = self.pools[pool].replicas[replica as usize].cut_short(self.now) {
            self.schedule(end, ServingEvent::StepEnded { pool, replica });
        }
    }

    fn schedule(&mut self, moment: f64, event: ServingEvent) {
        self.events.push(Reverse((FloatKey::new(moment), event)));
    }
}
