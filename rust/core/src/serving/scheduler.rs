//! The events of a request's life, in order of time.
//!
//! With one pool, a request goes to a worker, which prefills and decodes it. With two, as in SGLang,
//! the worker that will decode it first sets its cache aside. Then a worker of the other pool
//! prefills it and sends the cache over, and its first token comes when the cache has arrived.

use std::cmp::Reverse;
use std::collections::{BTreeSet, BinaryHeap};

use super::replica::Replica;
use super::worker::{Completed, Progress, Worker};
use super::{Outcome, Pool, RequestId, Requests};

const DECODE: usize = 0;
const PREFILL: usize = 1;
const EVENTS_BETWEEN_CHECKS: u32 = 4096;

/// Events of one moment come in this order.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    Received(RequestId),
    CacheArrived(RequestId),
    StepEnded {
        pool: usize,
        replica: u32,
    },
    /// A worker forms each step while the one before runs. So a request that comes during a step
    /// is too late for the next, and joins the queue only once that has begun.
    Queued {
        pool: usize,
        /// The bits of the moment at which it came.
        came: u64,
        request: RequestId,
    },
    /// An idle replica starts with all that has come at this moment.
    Woken {
        pool: usize,
        replica: u32,
    },
}

/// Workers sort by their place first, so that a tie spreads requests over the replicas.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct WorkerId {
    place: u32,
    replica: u32,
}

/// A pool at work.
struct Running<'a> {
    progress: Progress<'a>,
    replicas: Vec<Replica>,
    /// Each worker's unfinished requests, by replica and place, and then in order of that count.
    loads: Vec<Vec<u32>>,
    by_load: BTreeSet<(u32, WorkerId)>,
    worker_of: Vec<WorkerId>,
}

impl<'a> Running<'a> {
    fn new(pool: &'a Pool, steps: &'a [u32]) -> Self {
        let (replicas, workers) = (pool.replicas.len(), pool.costs.workers);
        let workers_of =
            |replica| (0..workers as u32).map(move |place| WorkerId { place, replica });
        Self {
            progress: Progress::new(pool, steps),
            replicas: (0..replicas).map(|number| Replica::new(number, workers)).collect(),
            loads: vec![vec![0; workers]; replicas],
            by_load: (0..replicas as u32).flat_map(workers_of).map(|id| (0, id)).collect(),
            worker_of: vec![WorkerId::default(); steps.len()],
        }
    }

    fn worker(&mut self, id: WorkerId) -> (&mut Worker, &mut Progress<'a>) {
        (&mut self.replicas[id.replica as usize].workers[id.place as usize], &mut self.progress)
    }

    /// Gives a request to the worker that has the fewest.
    fn assign(&mut self, request: RequestId) -> WorkerId {
        let &(_, id) = self.by_load.first().expect("a pool has a worker");
        self.change_load(id, 1);
        self.worker_of[request as usize] = id;
        id
    }

    fn queue(&mut self, request: RequestId) -> WorkerId {
        let id = self.worker_of[request as usize];
        self.worker(id).0.waiting.push_back(request);
        id
    }

    fn release(&mut self, request: RequestId) -> WorkerId {
        let id = self.worker_of[request as usize];
        self.change_load(id, -1);
        let (worker, progress) = self.worker(id);
        worker.release(request, progress);
        id
    }

    fn change_load(&mut self, id: WorkerId, by: i32) {
        let load = &mut self.loads[id.replica as usize][id.place as usize];
        self.by_load.remove(&(*load, id));
        *load = load.wrapping_add_signed(by);
        self.by_load.insert((*load, id));
    }
}

struct Scheduler<'a> {
    requests: &'a Requests,
    pools: Vec<Running<'a>>,
    /// By the bits of their moments, which sort as the moments do since none is negative.
    events: BinaryHeap<Reverse<(u64, Event)>>,
    now: f64,
    /// The requests that their clients have sent so far.
    sent: usize,
    outcome: Outcome,
}

/// Serves all the requests on a pool, for which another may prefill.
///
/// Gives `None` once `keep_going` says no.
pub fn serve(
    requests: &Requests,
    decode: &Pool,
    prefill: Option<&Pool>,
    mut keep_going: impl FnMut() -> bool,
) -> Option<Outcome> {
    let no_steps = vec![0; requests.steps.len()];
    let mut pools = vec![Running::new(decode, &requests.steps)];
    pools.extend(prefill.map(|pool| Running::new(pool, &no_steps)));
    let mut scheduler = Scheduler::new(requests, pools);
    while (0..EVENTS_BETWEEN_CHECKS).all(|_| scheduler.handle_next_event()) {
        if !keep_going() {
            return None;
        }
    }
    let Scheduler { mut outcome, pools, .. } = scheduler;
    outcome.replica = pools[DECODE].worker_of.iter().map(|id| id.replica).collect();
    outcome.usage = pools.iter().map(|pool| pool.progress.usage).collect();
    Some(outcome)
}

impl<'a> Scheduler<'a> {
    fn new(requests: &'a Requests, pools: Vec<Running<'a>>) -> Self {
        let unknown = vec![f64::NAN; requests.steps.len()];
        let outcome = Outcome {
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

    /// Says whether there was one.
    fn handle_next_event(&mut self) -> bool {
        if self.requests.clients.is_none() {
            self.send_due_requests();
        }
        let Some(Reverse((bits, event))) = self.events.pop() else { return false };
        let moment = f64::from_bits(bits);
        self.now = self.now.max(moment);
        match event {
            Event::Received(request) => self.receive(request),
            Event::CacheArrived(request) => {
                let sender = self.pools[PREFILL].release(request);
                self.interrupt(PREFILL, sender.replica);
                self.start_decoding(request);
                self.interrupt(DECODE, self.pools[DECODE].worker_of[request as usize].replica);
            }
            Event::Queued { pool, request, .. } => {
                let worker = self.pools[pool].queue(request);
                self.interrupt(pool, worker.replica);
            }
            // A stretch that was cut short leaves its old end among the events.
            Event::StepEnded { pool, replica } | Event::Woken { pool, replica } => {
                if self.pools[pool].replicas[replica as usize].busy_until() == Some(moment) {
                    self.end_step(pool, replica);
                }
            }
        }
        true
    }

    /// Open arrivals join the events only when they are due, which keeps the heap small.
    fn send_due_requests(&mut self) {
        while let Some(&arrival) = self.requests.arrival.get(self.sent) {
            let next_event = self.events.peek().map(|Reverse((bits, _))| f64::from_bits(*bits));
            if next_event.is_some_and(|moment| moment < arrival) {
                break;
            }
            self.send_next_request(arrival);
        }
    }

    fn send_next_request(&mut self, moment: f64) {
        let Some(intake) = self.requests.intake.get(self.sent) else { return };
        self.outcome.arrival[self.sent] = moment;
        self.schedule(moment + intake, Event::Received(self.sent as RequestId));
        self.sent += 1;
    }

    fn receive(&mut self, request: RequestId) {
        if self.has_prefill_pool() {
            self.pools[DECODE].assign(request);
            let worker = self.pools[DECODE].queue(request);
            self.hand_to_prefill(worker);
        } else {
            self.have_prefilled(DECODE, request);
        }
    }

    fn have_prefilled(&mut self, pool: usize, request: RequestId) {
        let replica = self.pools[pool].assign(request).replica;
        self.cut_short(pool, replica);
        let step_ends = self.pools[pool].replicas[replica as usize].busy_until();
        let queued = Event::Queued { pool, came: self.now.to_bits(), request };
        self.schedule(step_ends.unwrap_or(self.now), queued);
    }

    /// Has the other pool prefill all the waiting requests for which this worker has room.
    fn hand_to_prefill(&mut self, id: WorkerId) {
        loop {
            let (worker, progress) = self.pools[DECODE].worker(id);
            let Some(request) = worker.admit(progress) else { break };
            self.have_prefilled(PREFILL, request);
        }
    }

    fn end_step(&mut self, pool: usize, replica: u32) {
        let (running, mut done) = (&mut self.pools[pool], Completed::default());
        running.replicas[replica as usize].advance(&mut running.progress, &mut done);
        for request in done.requests {
            self.finish(request);
        }
        for request in done.prompts {
            match pool {
                PREFILL => self.send_cache(request),
                _ => self.start_decoding(request),
            }
        }
        let takes_prompts = pool == PREFILL || !self.has_prefill_pool();
        let Running { replicas, progress, .. } = &mut self.pools[pool];
        if let Some(end) = replicas[replica as usize].begin(self.now, takes_prompts, progress) {
            self.schedule(end, Event::StepEnded { pool, replica });
        }
    }

    /// A worker sends its caches one after another. Their size is that on the receiver's GPUs.
    fn send_cache(&mut self, request: RequestId) {
        let bytes = self.pools[DECODE].progress.pool.demands.prompt_bytes[request as usize];
        let id = self.pools[PREFILL].worker_of[request as usize];
        let (worker, progress) = self.pools[PREFILL].worker(id);
        let costs = &progress.pool.replicas[id.replica as usize];
        worker.sending_until = worker.sending_until.max(self.now);
        worker.sending_until += bytes as f64 * costs.send_per_byte;
        let arrives = worker.sending_until + costs.send_latency;
        self.schedule(arrives, Event::CacheArrived(request));
    }

    fn start_decoding(&mut self, request: RequestId) {
        let place = request as usize;
        // A request that was preempted has had its first token.
        if self.outcome.first_token[place].is_nan() {
            self.outcome.first_token[place] = self.now;
        }
        if self.requests.steps[place] == 0 {
            return self.finish(request);
        }
        let id = self.pools[DECODE].worker_of[place];
        self.pools[DECODE].worker(id).0.ready.push(request);
    }

    fn finish(&mut self, request: RequestId) {
        let finish = &mut self.outcome.finish[request as usize];
        assert!(finish.is_nan(), "request {request} finished twice");
        *finish = self.now;
        let worker = self.pools[DECODE].release(request);
        if self.has_prefill_pool() {
            self.hand_to_prefill(worker);
        }
        if self.requests.clients.is_some() {
            self.send_next_request(self.now);
        }
    }

    fn has_prefill_pool(&self) -> bool {
        self.pools.len() > PREFILL
    }

    /// Has a replica form its batches anew, as soon as it can.
    fn interrupt(&mut self, pool: usize, replica: u32) {
        if self.pools[pool].replicas[replica as usize].wake(self.now) {
            self.schedule(self.now, Event::Woken { pool, replica });
        }
        self.cut_short(pool, replica);
    }

    fn cut_short(&mut self, pool: usize, replica: u32) {
        if let Some(end) = self.pools[pool].replicas[replica as usize].cut_short(self.now) {
            self.schedule(end, Event::StepEnded { pool, replica });
        }
    }

    fn schedule(&mut self, moment: f64, event: Event) {
        self.events.push(Reverse((moment.to_bits(), event)));
    }
}
