//! The router, and lowering onto it.

use std::sync::Arc;

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1, PyReadonlyArray2};
use pyo3::prelude::*;
use pyo3::types::{IntoPyDict, PyDict};
use railsim_core::fabric::{Fabric, Gpu, Link, Relay, Zone};
use railsim_core::lower::{DetourRequest, Lowered, Options, lower};
use railsim_core::ragged::Ragged;
use railsim_core::routing::{self, Routing};
use railsim_core::traffic::{Body, Exchange, Hop, LowerError, Pattern};
use railsim_core::{bounds, graph, shapes};

use crate::columns::{borrowed, column, indices, optional, ragged};
use crate::engine::Crowd;
use crate::signals::Signals;

pyo3::create_exception!(railsim._core, NoRoute, pyo3::exceptions::PyException);
pyo3::create_exception!(railsim._core, TooLarge, pyo3::exceptions::PyException);

type Column<'py, T> = Bound<'py, PyArray1<T>>;
type Cuts<'py> = (Column<'py, i64>, Column<'py, f64>, Column<'py, f64>);

#[pyclass(frozen, module = "railsim._core")]
struct Router(routing::Router);

#[pymethods]
impl Router {
    #[new]
    fn new(fabric: &Bound<'_, PyAny>) -> PyResult<Self> {
        let converted = read_fabric(fabric)?;
        Ok(Self(fabric.py().detach(|| routing::Router::new(converted))))
    }

    fn lower<'py>(
        &self,
        py: Python<'py>,
        patterns: Vec<Bound<'py, PyAny>>,
        options: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, PyDict>> {
        let each = patterns.iter().zip(indices(options, "queue_pairs")?);
        let patterns = each.map(read_pattern).collect::<PyResult<Vec<_>>>()?;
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

    /// The shape of each row of GPUs.
    fn shapes<'py>(&self, py: Python<'py>, groups: PyReadonlyArray2<i64>) -> Column<'py, i64> {
        let groups = groups.as_array();
        let gpus: Vec<u32> = groups.iter().map(|&gpu| gpu as u32).collect();
        let found = shapes::shapes(&self.0, &gpus, groups.ncols());
        PyArray1::from_iter(py, found.into_iter().map(i64::from))
    }

    fn least_latencies<'py>(
        &self,
        py: Python<'py>,
        gpu: u32,
        inward: bool,
    ) -> Bound<'py, PyArray1<f64>> {
        bounds::least_latencies(&self.0, gpu, inward).into_pyarray(py)
    }

    /// `levels` says for each link when it joins its ends.
    fn nested_cuts<'py>(&self, py: Python<'py>, levels: PyReadonlyArray1<i64>) -> Vec<Cuts<'py>> {
        let levels: Vec<u32> = levels.as_array().iter().map(|&level| level as u32).collect();
        let convert = |cuts: bounds::Cuts| {
            let side = PyArray1::from_iter(py, cuts.side.into_iter().map(i64::from));
            (side, cuts.out.into_pyarray(py), cuts.into.into_pyarray(py))
        };
        bounds::nested_cuts(&self.0.fabric, &levels).into_iter().map(convert).collect()
    }

    /// For each node, the lowest node that the chosen links connect it to.
    fn components<'py>(
        &self,
        py: Python<'py>,
        chosen: PyReadonlyArray1<bool>,
    ) -> Bound<'py, PyArray1<i64>> {
        let (fabric, chosen) = (&self.0.fabric, chosen.as_array());
        let links = fabric.links.iter().zip(chosen).filter(|(_, chosen)| **chosen);
        let parts = graph::components(fabric.tier.len(), links.map(|(l, _)| (l.src, l.dst)));
        PyArray1::from_iter(py, parts.into_iter().map(i64::from))
    }
}

fn read_fabric(fabric: &Bound<'_, PyAny>) -> PyResult<Fabric> {
    let ints = |name| indices(fabric, name);
    let (domain, host) = (ints("domain_of")?, ints("host_of")?);
    let (partition, gateway) = (ints("partition_of")?, ints("gateway")?);
    let (border, pxn) = (ints("border_gateway")?, column::<bool>(fabric, "pxn")?);
    let rails = ints("rails")?;
    let gpu = |i: usize| Gpu {
        domain: domain[i],
        host: host[i],
        partition: partition[i],
        rails: rails[i],
        gateway: gateway[i],
        border_gateway: border[i],
        pxn: pxn[i],
    };
    let (whole, floats) =
        (|name| borrowed::<i64>(fabric, name), |name| borrowed::<f64>(fabric, name));
    let whole = [whole("src")?, whole("dst")?, whole("zone")?, whole("kind")?];
    let floats = [floats("nominal")?, floats("bandwidth")?, floats("hop_latency")?];
    let [src, dst, zone, kind] = whole.each_ref().map(|column| column.as_array());
    let [nominal, bandwidth, latency] = floats.each_ref().map(|column| column.as_array());
    let link = |i: usize| Link {
        src: src[i] as u32,
        dst: dst[i] as u32,
        nominal: nominal[i],
        bandwidth: bandwidth[i],
        latency: latency[i],
        zone: [Zone::Inside, Zone::Network, Zone::Border, Zone::Host][zone[i] as usize],
        kind: kind[i] as u32,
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

/// A `railsim.engine.router_options.RouterOptions`.
fn read_options(options: &Bound<'_, PyAny>) -> PyResult<Options> {
    let seed: Option<u64> = options.getattr("ecmp_seed")?.extract()?;
    let read_request = |request: Bound<'_, PyAny>| -> PyResult<_> {
        Ok(DetourRequest { set: indices(&request, "set")?, bytes: column(&request, "bytes")? })
    };
    Ok(Options {
        routing: seed.map_or(Routing::Spray, |seed| Routing::Ecmp { seed }),
        detours: optional(options, "detours")?.map(read_request).transpose()?,
        lists_streams: options.getattr("lists_streams")?.extract()?,
        fold: options.getattr("fold")?.extract()?,
        most_listed: options.getattr("most_listed")?.extract()?,
        budget: options.getattr("budget")?.extract()?,
        sums_equal_flows: options.getattr("sums_equal_flows")?.extract()?,
        least_crowd: options.getattr("least_crowd")?.extract()?,
    })
}

/// A `railsim.schedules.traffic.Flows` or `Exchange`.
fn read_pattern((pattern, queue_pairs): (&Bound<'_, PyAny>, u32)) -> PyResult<Pattern> {
    Ok(Pattern {
        body: read_body(pattern)?,
        communicators: ragged(pattern, "communicators")?,
        job: indices(pattern, "job")?,
        forwards_anywhere: pattern.getattr("forwards_anywhere")?.extract()?,
        in_channels: pattern.getattr("in_channels")?.extract()?,
        through_host: pattern.getattr("through_host")?.extract()?,
        always_through_host: pattern.getattr("always_through_host")?.extract()?,
        queue_pairs,
    })
}

fn read_body(pattern: &Bound<'_, PyAny>) -> PyResult<Body> {
    if pattern.hasattr("groups")? {
        let (groups, size) = (ragged(pattern, "groups")?, pattern.getattr("size")?.extract()?);
        let border_only = pattern.getattr("border_only")?.extract()?;
        let paced = pattern.getattr("paced")?.extract()?;
        let shares: Option<PyReadonlyArray2<f64>> = pattern.getattr("shares")?.extract()?;
        let shares = shares.map(|shares| {
            shares.as_array().as_standard_layout().into_owned().into_raw_vec_and_offset().0
        });
        return Ok(Body::Exchange(Exchange::new(groups, size, shares, border_only, paced)));
    }
    let (hops, pins) = (pattern.getattr("hops")?, pattern.getattr("pins")?);
    let size = column::<f64>(pattern, "size")?;
    let whole = |name| borrowed::<i64>(&hops, name);
    let (whole, weight) =
        ([whole("flow")?, whole("src")?, whole("dst")?], borrowed(&hops, "weight")?);
    let ([flow, src, dst], weight) =
        (whole.each_ref().map(|one| one.as_array()), weight.as_array());
    // A switch is −1 in Python, which becomes a number past every GPU.
    let hop = |i: usize| {
        (flow[i] as u32, Hop { src: src[i] as u32, dst: dst[i] as u32, weight: weight[i] })
    };
    let hops = Ragged::grouped(size.len(), (0..flow.len()).map(hop));
    let pinned = indices(&pins, "link")?.into_iter().zip(column::<f64>(&pins, "weight")?);
    let pins = Ragged::grouped(size.len(), indices(&pins, "flow")?.into_iter().zip(pinned));
    let apart = pattern.getattr("apart")?.extract()?;
    Ok(Body::Flows { size, hops, pins, apart })
}

fn write_lowered<'py>(py: Python<'py>, lowered: Lowered) -> PyResult<Bound<'py, PyDict>> {
    let out = PyDict::new(py);
    let ints = |name: &str, values: &mut dyn Iterator<Item = u32>| {
        out.set_item(name, PyArray1::from_iter(py, values.map(i64::from)))
    };
    let floats = |name: &str, values: &mut dyn Iterator<Item = f64>| {
        out.set_item(name, PyArray1::from_iter(py, values))
    };
    let (flows, uses) = (&lowered.kinds.flows, &lowered.kinds.uses);
    ints("pattern", &mut flows.iter().map(|flow| flow.pattern))?;
    floats("size", &mut flows.iter().map(|flow| flow.size))?;
    floats("latency_inside", &mut flows.iter().map(|f| f.latency.inside.unwrap_or(f64::NAN)))?;
    floats("latency_across", &mut flows.iter().map(|f| f.latency.across.unwrap_or(f64::NAN)))?;
    ints("forwarded", &mut flows.iter().filter(|f| f.latency.is_forwarded).map(|f| f.pattern))?;
    ints("offsets", &mut uses.offsets().iter().copied())?;
    ints("classes", &mut uses.values().iter().map(|used| used.0))?;
    floats("coefficient", &mut uses.values().iter().map(|used| used.1))?;
    floats("capacity", &mut lowered.capacity.iter().copied())?;
    ints("example", &mut lowered.example.iter().copied())?;
    ints("link", &mut lowered.members.iter().map(|member| member.link))?;
    ints("class_of", &mut lowered.members.iter().map(|member| member.class))?;
    floats("share", &mut lowered.members.iter().map(|member| member.share))?;
    ints("sprayed_links", &mut lowered.sprayed_links.iter().copied())?;
    let (streams, paths) = (&lowered.streams.all, &lowered.streams.paths);
    ints("stream_kind", &mut streams.iter().map(|stream| stream.flow))?;
    floats("stream_weight", &mut streams.iter().map(|stream| stream.weight))?;
    floats("stream_part", &mut streams.iter().map(|stream| stream.part))?;
    ints("path_offsets", &mut paths.offsets().iter().copied())?;
    ints("path_links", &mut paths.values().iter().copied())?;
    ints("summed", &mut lowered.summed.iter().copied())?;
    let crowds = lowered.crowds.into_iter().map(|(kind, crowd)| (kind, Crowd(Arc::new(crowd))));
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
    module.add_class::<Router>()
}
