//! The wait of sprayed packets on the unluckiest of several parallel links.
//!
//! Spraying fills parallel links evenly only on average. If each gets N packets, the fullest gets
//! about c × √N more. A flow has arrived only when that link has sent its excess too, and that
//! takes extra time only if the links had none to spare. With c = 2, links that were full with
//! 100 packets each end 20 packet times late, and links that were half full end on time.

use super::stepping::Stepper;
use super::transfers::Transfers;

#[derive(Clone, Debug, Default)]
pub struct Spraying {
    /// By link: c² times the bytes of a packet, times the number of parallel links that it stands
    /// for. Its excess is the root of this times its load. Zero where nothing is sprayed.
    pub scatter: Vec<f64>,
    /// By transfer: the share of its time on a link during which it has packets on the wire.
    pub duty: Vec<f64>,
}

/// Follows what the sprayed links carry, as flows begin and end.
pub struct SprayedLoads<'a> {
    transfers: &'a Transfers,
    spraying: &'a Spraying,
    /// By link: the summed coefficients of the flows under way.
    under_way: Vec<f64>,
    /// By link: the bytes of the flows that have ended.
    ended: Vec<f64>,
    /// By link. The two columns above count a crowd as ended, and these are its flows that are not.
    in_crowds: Vec<Unfinished>,
    /// By hop: the bytes that had ended on its link when its flow began.
    ended_before: Vec<f64>,
}

#[derive(Clone, Copy, Default)]
struct Unfinished {
    coefficient: f64,
    bytes: f64,
}

impl<'a> SprayedLoads<'a> {
    pub fn new(transfers: &'a Transfers, spraying: &'a Spraying) -> Self {
        let by_link = vec![0.0; transfers.capacity.len()];
        let ended_before = vec![0.0; transfers.coefficient.len()];
        let in_crowds = vec![Unfinished::default(); by_link.len()];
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
        for (hop, link, on_wire) in self.sprayed_hops(flow) {
            self.ended_before[hop] = self.ended[link] - self.in_crowds[link].bytes;
            if is_crowd {
                self.ended[link] += on_wire * self.transfers.size[flow];
                self.in_crowds[link].bytes += on_wire * self.transfers.size[flow];
            } else {
                self.under_way[link] += on_wire;
            }
        }
    }

    /// Must be called before any transfer begins or ends after a step.
    pub fn follow_crowds(&mut self, stepper: &Stepper) {
        self.in_crowds.fill(Unfinished::default());
        stepper.crowd_flows(|transfer, link, coefficient, bytes| {
            let (unfinished, duty) =
                (&mut self.in_crowds[link as usize], self.spraying.duty[transfer]);
            unfinished.coefficient += coefficient * duty;
            unfinished.bytes += bytes * duty;
        });
    }

    pub fn end(&mut self, flow: usize) {
        if self.transfers.crowd(flow as u32).is_some() {
            return;
        }
        for (_, link, on_wire) in self.sprayed_hops(flow) {
            self.under_way[link] -= on_wire;
            self.ended[link] += on_wire * self.transfers.size[flow];
        }
    }

    /// How late a flow's last packet is, if the flow has just ended after `took` seconds.
    pub fn delay(&self, flow: usize, took: f64) -> f64 {
        let late = self.sprayed_hops(flow).map(|(hop, link, _)| {
            let capacity = self.transfers.capacity[link];
            // Sharing is fair, so each flow that is still under way has sent about as much.
            let crowds = self.in_crowds[link];
            let under_way = self.under_way[link].max(0.0) + crowds.coefficient;
            let ended = (self.ended[link] - crowds.bytes - self.ended_before[hop]).max(0.0);
            let load = ended + under_way * self.transfers.size[flow];
            let load = load.min(capacity * took * self.spraying.duty[flow]);
            (load + (self.spraying.scatter[link] * load).sqrt()) / capacity - took
        });
        late.fold(0.0, f64::max)
    }

    /// Each one's place among all hops, its link, and its bytes on the wire for a byte of the flow.
    fn sprayed_hops(&self, flow: usize) -> impl Iterator<Item = (usize, usize, f64)> + use<'a> {
        let (transfers, Spraying { scatter, duty }) = (self.transfers, self.spraying);
        (transfers.links.span(flow).zip(transfers.hops(flow)))
            .filter(|&(_, (link, _))| scatter[link as usize] > 0.0)
            .map(move |(hop, (link, coefficient))| (hop, link as usize, coefficient * duty[flow]))
    }
}
