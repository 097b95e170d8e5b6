//! The extra wait of sprayed packets on the fullest of several parallel links.
//!
//! Spraying fills parallel links evenly only on average. If each link gets N packets on average,
//! the fullest gets about c × √N more. A flow has arrived only when that link has sent its excess
//! too, which takes extra time only if the links had no time to spare. With c = 2, links that were
//! full with 100 packets each end 20 packet times late, and links that were half full end on time.

use super::stepping::Stepper;
use super::transfers::Transfers;

#[derive(Clone, Debug, Default)]
pub struct Spraying {
    /// By link: c² × the bytes of a packet × the number of parallel links that it stands for. The
    /// link's excess bytes are √(scatter × load). It is zero where nothing is sprayed.
    pub scatter: Vec<f64>,
    /// By transfer: the share of its time on a link during which it has packets on the wire.
    pub duty: Vec<f64>,
}

/// Tracks what the sprayed links carry as flows begin and end.
pub struct SprayedLoads<'a> {
    transfers: &'a Transfers,
    spraying: &'a Spraying,
    /// By link: the summed coefficients of the flows under way.
    under_way: Vec<f64>,
    /// By link: the bytes of the flows that have ended.
    ended: Vec<f64>,
    /// By link: the flows of crowds that are still under way. The two columns above count a whole
    /// crowd as ended from its beginning, and this corrects for that.
    in_crowds: Vec<UnfinishedLoad>,
    /// By hop: the bytes that had ended on its link when its flow began.
    ended_before: Vec<f64>,
}

#[derive(Clone, Copy, Default)]
struct UnfinishedLoad {
    coefficient: f64,
    bytes: f64,
}

/// A flow's hop over a sprayed link.
struct SprayedHop {
    /// Its index among the hops of all transfers.
    hop: usize,
    link: usize,
    /// The bytes on the wire for each byte of the flow.
    on_wire: f64,
}

impl<'a> SprayedLoads<'a> {
    pub fn new(transfers: &'a Transfers, spraying: &'a Spraying) -> Self {
        let by_link = vec![0.0; transfers.capacity.len()];
        let ended_before = vec![0.0; transfers.coefficient.len()];
        let in_crowds = vec![UnfinishedLoad::default(); by_link.len()];
        Self {
            transfers,
            spraying,
            under_way: by_link.clone(),
            ended: by_link,
            in_crowds,
            ended_before,
        }
    }

    pub fn begin(&mut self, flow: usize) {
        let is_crowd = self.transfers.crowd(flow as u32).is_some();
        for SprayedHop { hop, link, on_wire } in self.sprayed_hops(flow) {
            self.ended_before[hop] = self.ended[link] - self.in_crowds[link].bytes;
            if is_crowd {
                self.ended[link] += on_wire * self.transfers.size[flow];
                self.in_crowds[link].bytes += on_wire * self.transfers.size[flow];
            } else {
                self.under_way[link] += on_wire;
            }
        }
    }

    /// Updates `in_crowds`. After a step, this must be called before any transfer begins or ends.
    pub fn follow_crowds(&mut self, stepper: &Stepper) {
        self.in_crowds.fill(UnfinishedLoad::default());
        stepper.crowd_flows(|transfer, link, coefficient, bytes| {
            let unfinished = &mut self.in_crowds[link as usize];
            let duty = self.spraying.duty[transfer];
            unfinished.coefficient += coefficient * duty;
            unfinished.bytes += bytes * duty;
        });
    }

    pub fn end(&mut self, flow: usize) {
        if self.transfers.crowd(flow as u32).is_some() {
            return;
        }
        for SprayedHop { link, on_wire, .. } in self.sprayed_hops(flow) {
            self.under_way[link] -= on_wire;
            self.ended[link] += on_wire * self.transfers.size[flow];
        }
    }

    /// Returns how late a flow's last packet is, if the flow has just ended after `duration`
    /// seconds.
    pub fn delay(&self, flow: usize, duration: f64) -> f64 {
        let late = self.sprayed_hops(flow).map(|SprayedHop { hop, link, .. }| {
            let capacity = self.transfers.capacity[link];
            // Sharing is fair, so each flow that is still under way has sent about as much as this
            // one.
            let crowds = self.in_crowds[link];
            let under_way = self.under_way[link].max(0.0) + crowds.coefficient;
            let ended = (self.ended[link] - crowds.bytes - self.ended_before[hop]).max(0.0);
            let load = ended + under_way * self.transfers.size[flow];
            let load = load.min(capacity * duration * self.spraying.duty[flow]);
            (load + (self.spraying.scatter[link] * load).sqrt()) / capacity - duration
        });
        late.fold(0.0, f64::max)
    }

    fn sprayed_hops(&self, flow: usize) -> impl Iterator<Item = SprayedHop> + use<'a> {
        let transfers = self.transfers;
        let Spraying { scatter, duty } = self.spraying;
        (transfers.links.span(flow).zip(transfers.hops(flow)))
            .filter(|&(_, (link, _))| scatter[link as usize] > 0.0)
            .map(move |(hop, (link, coefficient))| SprayedHop {
                hop,
                link: link as usize,
                on_wire: coefficient * duty[flow],
            })
    }
}
