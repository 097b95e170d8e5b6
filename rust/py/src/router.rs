//! Bindings of the router and of lowering.

use std::sync::Arc;

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1, PyReadonlyArray2};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};
use railsim_core::direction::Direction;
use railsim_core::fabric::{Fabric, Gpu, Link, Relay, Zone};
use railsim_core::lower::{DetourRequest, LowerOptions, Lowered, lower};
use railsim_core::ragged::Ragged;
use railsim_core::routing::{self, Routing};
use railsim_core::traffic::{Exchange, Hop, LowerError, Pattern, PatternBody};
use railsim_core::{bounds, graph, shapes};

use crate::columns::{borrowed, column, indices, optional, ragged};
use crate::engine::PyCrowd;
use crate::signals::Signals;

pyo3::create_exception!(railsim._core, NoRoute, pyo3::exceptions::PyException);
pyo3::create_exception!(railsim._core, TooLarge, pyo3::exceptions::PyException);

type Column<'py, T> = Bound<'py, PyArray1<T>>;
/// The fields of a `CutLevel`, in order.
type CutColumns<'py> = (Column<'py, i64>, Column<'py, f64>, Column<'py, f64>);

/// The zones, in the order of their values in Python's `Zone`.
const ZONES: [Zone; 4] = [Zone::Inside, Zone::Network, Zone::Border, Zone::Host];

/// Routes and folds traffic on one fabric.
#[pyclass(frozen, name = "Router", module = "railsim._core")]
struct PyRouter(routing::Router);

#[pymethods]
impl PyRouter {
    #[new]
    fn new(fabric: &Bound<'_, PyAny>) -> PyResult<Self> {
        let converted = read_fabric(fabric)?;
        Ok(Self(fabric.py().detach(|| routing::Router::new(converted))))
    }

    /// Routes and folds the patterns, and returns the columns of the resulting transfers.
    fn lower<'py>(
        &self,
        py: Python<'py>,
        patterns: Vec<Bound<'py, PyAny>>,
        options: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let with_queue_pairs = patterns.iter().zip(indices(options, "queue_pairs")?);
        let patterns = with_queue_pairs
            .map(|(pattern, queue_pairs)| read_pattern(pattern, queue_pairs))
            .collect::<PyResult<Vec<_>>>()?;
        let options = read_options(options)?;
        let mut signals = Signals::new();
        let lowered =
            py.detach(|| lower(&self.0, &patterns, &options, &mut || signals.keep_going()));
        signals.raised?;
        match lowered {
            Ok(lowered) => write_lowered(py, lowered),
            Err(LowerError::NoRoute { src, dst }) => Err(NoRoute::new_err((src, dst))),
            Err(LowerError::TooManyFlows(count)) => Err(TooLarge::new_err(count)),
            Err(_) => Err(TooLarge::new_err(0)),
        }
    }

    /// Returns the shape of each row of GPUs.
    fn shapes<'py>(&self, py: Python<'py>, groups: PyReadonlyArray2<i64>) -> Column<'py, i64> {
        let groups = groups.as_array();
        let gpus: Vec<u32> = groups.iter().map(|&gpu| gpu as u32).collect();
        let found = shapes::shapes(&self.0, &gpus, groups.ncols());
        PyArray1::from_iter(py, found.into_iter().map(i64::from))
    }

    /// Returns the least latency from `gpu` to every GPU or, if `inward`, from every GPU to `gpu`.
    fn least_latencies<'py>(
        &self,
        py: Python<'py>,
        gpu: u32,
        inward: bool,
    ) -> Bound<'py, PyArray1<f64>> {
        let direction = if inward { Direction::Backward } else { Direction::Forward };
        bounds::least_latencies(&self.0, gpu, direction).into_pyarray(py)
    }

    /// Returns ever coarser cuts. `levels` gives, for each link, the level after which its two ends
    /// are on the same side.
    fn nested_cuts<'py>(
        &self,
        py: Python<'py>,
        levels: PyReadonlyArray1<i64>,
    ) -> Vec<CutColumns<'py>> {
        let levels: Vec<u32> = levels.as_array().iter().map(|&level| level as u32).collect();
        let convert = |cuts: bounds::CutLevel| {
            let side = PyArray1::from_iter(py, cuts.side.into_iter().map(i64::from));
            (side, cuts.bandwidth_out.into_pyarray(py), cuts.bandwidth_in.into_pyarray(py))
        };
        bounds::nested_cuts(&self.0.fabric, &levels).into_iter().map(convert).collect()
    }

    /// Returns, for each node, the lowest node that the chosen links connect it to.
    fn components<'py>(
        &self,
        py: Python<'py>,
        chosen: PyReadonlyArray1<bool>,
    ) -> Bound<'py, PyArray1<i64>> {
        let fabric = &self.0.fabric;
        let chosen = chosen.as_array();
        let links = fabric.links.iter().zip(chosen).filter(|(_, chosen)| **chosen);
        let parts =
            graph::components(fabric.tier.len(), links.map(|(link, _)| (link.src, link.dst)));
        PyArray1::from_iter(py, parts.into_iter().map(i64::from))
    }
}

fn read_fabric(fabric: &Bound<'_, PyAny>) -> PyResult<Fabric> {
    let ints = |name| indices(fabric, name);
    let domain = ints("domain_of")?;
    let host = ints("host_of")?;
    let partition = ints("partition_of")?;
    let gateway = ints("gateway")?;
    let border = ints("border_gateway")?;
    let pxn = column::<bool>(fabric, "pxn")?;
    let rails = ints("rails")?;
    let gpu = |row: usize| Gpu {
        domain: domain[row],
        host: host[row],
        partition: partition[row],
        rails: rails[row],
        gateway: gateway[row],
        border_gateway: border[row],
        pxn: pxn[row],
    };
    let int_column = |name| borrowed::<i64>(fabric, name);
    let float_column = |name| borrowed::<f64>(fabric, name);
    let int_columns =
        [int_column("src")?, int_column("dst")?, int_column("zone")?, int_column("kind")?];
    let float_columns =
        [float_column("nominal")?, float_column("bandwidth")?, float_column("hop_latency")?];
    let [src, dst, zone, kind] = int_columns.each_ref().map(|column| column.as_array());
    let [nominal, bandwidth, latency] = float_columns.each_ref().map(|column| column.as_array());
    let link = |row: usize| Link {
        src: src[row] as u32,
        dst: dst[row] as u32,
        nominal: nominal[row],
        bandwidth: bandwidth[row],
        latency: latency[row],
        zone: ZONES[zone[row] as usize],
        kind: kind[row] as u32,
    };
    Ok(Fabric {
        gpus: (0..domain.len()).map(gpu).collect(),
        tier: ints("tier")?,
        links: (0..src.len()).map(link).collect(),
        relay: match fabric.getattr("relay")?.extract::<String>()?.as_str() {
            "domain" => Relay::Domain,
            "job" => Relay::Job,
            "nccl" => Relay::Nccl,
            _ => Relay::None,
        },
        recover: fabric.getattr("recover")?.extract()?,
        adapts_locally: fabric.getattr("adapts_locally")?.extract()?,
    })
}

/// Reads a `railsim.engine.router_options.RouterOptions`.
fn read_options(options: &Bound<'_, PyAny>) -> PyResult<LowerOptions> {
    let seed: Option<u64> = options.getattr("ecmp_seed")?.extract()?;
    let read_request = |request: Bound<'_, PyAny>| -> PyResult<_> {
        Ok(DetourRequest { set: indices(&request, "set")?, bytes: column(&request, "bytes")? })
    };
    Ok(LowerOptions {
        routing: seed.map_or(Routing::Spray, |seed| Routing::Ecmp { seed }),
        detours: optional(options, "detours")?.map(read_request).transpose()?,
        lists_streams: options.getattr("lists_streams")?.extract()?,
        fold: options.getattr("fold")?.extract()?,
        max_listed: options.getattr("max_listed")?.extract()?,
        budget: options.getattr("budget")?.extract()?,
        sums_equal_flows: options.getattr("sums_equal_flows")?.extract()?,
        min_crowd: options.getattr("min_crowd")?.extract()?,
    })
}

/// Reads a `Flows` or an `Exchange` of `railsim.schedules.traffic`.
fn read_pattern(pattern: &Bound<'_, PyAny>, queue_pairs: u32) -> PyResult<Pattern> {
    Ok(Pattern {
        body: read_body(pattern)?,
        communicators: ragged(pattern, "communicators")?,
        job: indices(pattern, "job")?,
        forwards_anywhere: pattern.getattr("forwards_anywhere")?.extract()?,
        is_ring_or_tree: pattern.getattr("is_ring_or_tree")?.extract()?,
        host_link_kinds: pattern.getattr("host_link_kinds")?.extract()?,
        always_through_host: pattern.getattr("always_through_host")?.extract()?,
        queue_pairs,
    })
}

fn read_body(pattern: &Bound<'_, PyAny>) -> PyResult<PatternBody> {
    if pattern.hasattr("groups")? {
        let groups = ragged(pattern, "groups")?;
        let size = pattern.getattr("size")?.extract()?;
        let border_only = pattern.getattr("border_only")?.extract()?;
        let lockstep = pattern.getattr("lockstep")?.extract()?;
        let shares: Option<PyReadonlyArray2<f64>> = pattern.getattr("shares")?.extract()?;
        let shares = shares.map(|shares| {
            let row_major = shares.as_array().as_standard_layout().into_owned();
            let (values, _offset) = row_major.into_raw_vec_and_offset();
            values
        });
        return Ok(PatternBody::Exchange(Exchange::new(
            groups,
            size,
            shares,
            border_only,
            lockstep,
        )));
    }
    let hops = pattern.getattr("hops")?;
    let pins = pattern.getattr("pins")?;
    let size = column::<f64>(pattern, "size")?;
    let int_column = |name| borrowed::<i64>(&hops, name);
    let int_columns = [int_column("flow")?, int_column("src")?, int_column("dst")?];
    let [flow, src, dst] = int_columns.each_ref().map(|column| column.as_array());
    let weight_column = borrowed(&hops, "weight")?;
    let weight = weight_column.as_array();
    // A domain's switch is −1 in Python, which becomes a number past every GPU.
    let hop = |row: usize| {
        (flow[row] as u32, Hop { src: src[row] as u32, dst: dst[row] as u32, weight: weight[row] })
    };
    let hops = Ragged::grouped(size.len(), (0..flow.len()).map(hop));
    let pinned = indices(&pins, "link")?.into_iter().zip(column::<f64>(&pins, "weight")?);
    let pins = Ragged::grouped(size.len(), indices(&pins, "flow")?.into_iter().zip(pinned));
    let separate_patterns = pattern.getattr("separate_patterns")?.extract()?;
    Ok(PatternBody::Flows { size, hops, pins, separate_patterns })
}

fn write_lowered<'py>(py: Python<'py>, lowered: Lowered) -> PyResult<Bound<'py, PyDict>> {
    let out = PyDict::new(py);
    let ints = |name: &str, values: &mut dyn Iterator<Item = u32>| {
        out.set_item(name, PyArray1::from_iter(py, values.map(i64::from)))
    };
    let floats = |name: &str, values: &mut dyn Iterator<Item = f64>| {
        out.set_item(name, PyArray1::from_iter(py, values))
    };
    let flows = &lowered.kinds.flows;
    let uses = &lowered.kinds.uses;
    ints("pattern", &mut flows.iter().map(|flow| flow.pattern))?;
    floats("size", &mut flows.iter().map(|flow| flow.size))?;
    floats(
        "latency_inside",
        &mut flows.iter().map(|flow| flow.latency.inside.unwrap_or(f64::NAN)),
    )?;
    floats(
        "latency_across",
        &mut flows.iter().map(|flow| flow.latency.across.unwrap_or(f64::NAN)),
    )?;
    ints(
        "forwarded",
        &mut flows.iter().filter(|flow| flow.latency.is_forwarded).map(|flow| flow.pattern),
    )?;
    ints("offsets", &mut uses.offsets().iter().copied())?;
    ints("classes", &mut uses.values().iter().map(|&(class, _)| class))?;
    floats("coefficient", &mut uses.values().iter().map(|&(_, coefficient)| coefficient))?;
    floats("capacity", &mut lowered.capacity.iter().copied())?;
    ints("example", &mut lowered.example.iter().copied())?;
    ints("link", &mut lowered.members.iter().map(|member| member.link))?;
    ints("class_of", &mut lowered.members.iter().map(|member| member.class))?;
    floats("share", &mut lowered.members.iter().map(|member| member.share))?;
    ints("sprayed_links", &mut lowered.sprayed_links.iter().copied())?;
    let streams = &lowered.streams.all;
    let paths = &lowered.streams.paths;
    ints("stream_kind", &mut streams.iter().map(|stream| stream.flow))?;
    floats("stream_weight", &mut streams.iter().map(|stream| stream.weight))?;
    floats("stream_part", &mut streams.iter().map(|stream| stream.part))?;
    ints("path_offsets", &mut paths.offsets().iter().copied())?;
    ints("path_links", &mut paths.values().iter().copied())?;
    ints("summed", &mut lowered.summed.iter().copied())?;
    let crowds = lowered.crowds.into_iter().map(|(kind, crowd)| (kind, PyCrowd(Arc::new(crowd))));
    out.set_item("crowds", crowds.into_py_dict(py)?)?;
    out.set_item("is_crowded", lowered.is_crowded)?;
    out.set_item("is_planned", PyArray1::from_slice(py, &lowered.is_planned))?;
    out.set_item("lacks_detours", lowered.lacks_detours)?;
    Ok(out)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add("NoRoute", module.py().get_type::<NoRoute>())?;
    module.add("TooLarge", module.py().get_type::<TooLarge>())?;
    module.add("MAX_FLOWS", railsim_core::traffic::MAX_FLOWS)?;
    module.add_class::<PyRouter>()
}
