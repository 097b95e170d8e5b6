//! Bindings of schedule synthesis, and of the lower bounds that come from maximum flows.

use std::time::Instant;

use numpy::PyArray1;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use railsim_core::bounds::cuts;
use railsim_core::bounds::lengths::{PairBytes, bound_from_lengths, find_lengths};
use railsim_core::graph::{Arc, Network};
use railsim_core::synthesis::packing::{Depth, HopTable, Tree, least_depth, pack};
use railsim_core::synthesis::{
    Chunks, GreedyParams, RoutedSend, SendHops, SendPlan, Strategy, SynthesisError, synthesize,
};

use crate::columns::{column, indices, ragged};
use crate::signals::Signals;

/// The planners poll very often, so only one poll in this many reads the clock.
const CALLS_BETWEEN_CHECKS: u32 = 16;

/// Plans a `railsim.synthesis.greedy.Attempt`. The result is empty if the attempt's seconds ran
/// out, and has only `no_route` if a chunk cannot reach a GPU that wants it.
#[pyfunction]
fn greedy_sends<'py>(problem: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyDict>> {
    let py = problem.py();
    let mut network = read_network(&problem.getattr("network")?)?;
    let chunks = read_chunks(&problem.getattr("chunks")?)?;
    let params = problem.getattr("params")?;
    if params.getattr("channels")?.extract()? {
        network = network.split_into_channels();
    }
    let strategy = read_strategy(&params, &problem.getattr("given")?, &network)?;
    let params = read_params(&params)?;
    let seconds = problem.getattr("seconds")?.extract::<f64>()?;
    let began = Instant::now();
    let mut calls = 0u32;
    let mut signals = Signals::new();
    let mut keep_going = || {
        calls = calls.wrapping_add(1);
        if !calls.is_multiple_of(CALLS_BETWEEN_CHECKS) {
            return true;
        }
        signals.keep_going() && began.elapsed().as_secs_f64() < seconds
    };
    let planned = py.detach(|| synthesize(&network, &chunks, strategy, &params, &mut keep_going));
    signals.raised?;
    let out = PyDict::new(py);
    match planned {
        Ok(plan) => write_plan(&out, &plan)?,
        Err(SynthesisError::NoRoute { src, dst }) => out.set_item("no_route", (src, dst))?,
        Err(SynthesisError::Stopped) => {}
    }
    Ok(out)
}

/// Returns the lower bound, as `time`, for a `Spread` or a `Pairs` of `railsim.engine.flow_bounds`.
#[pyfunction]
fn tightest_cut<'py>(problem: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyDict>> {
    let py = problem.py();
    let network = read_network(&problem.getattr("network")?)?;
    let ranks = indices(problem, "ranks")?;
    let time = if problem.hasattr("supply")? {
        let supply = column::<f64>(problem, "supply")?;
        py.detach(|| cuts::tightest_cut(&network, &supply, &ranks))
    } else {
        let bytes = column(problem, "bytes")?;
        let rounds = problem.getattr("rounds")?.extract()?;
        let intact = read_network(&problem.getattr("intact")?)?;
        let demand = PairBytes { ranks: &ranks, bytes: &bytes };
        py.detach(|| bound_from_lengths(&network, &demand, &find_lengths(&intact, &demand, rounds)))
    };
    let out = PyDict::new(py);
    out.set_item("time", time)?;
    Ok(out)
}

/// Returns the least depth that the trees of a packing problem need: their hops, and how many of
/// those leave a domain.
#[pyfunction]
fn least_tree_depth(problem: &Bound<'_, PyAny>) -> PyResult<Option<(u32, u32)>> {
    let (hops, trees) = read_trees(problem)?;
    let depth = problem.py().detach(|| least_depth(&hops, &trees));
    Ok(depth.map(|depth| (depth.hops, depth.across)))
}

/// Returns the trees of a packing problem, or `None` if its hops do not connect all ranks.
#[pyfunction]
#[pyo3(signature = (problem, limit))]
fn pack_trees<'py>(
    problem: &Bound<'py, PyAny>,
    limit: Option<(u32, u32)>,
) -> PyResult<Option<Bound<'py, PyDict>>> {
    let py = problem.py();
    let (hops, trees) = read_trees(problem)?;
    let roots_move = problem.getattr("roots_move")?.extract()?;
    let limit = limit.map(|(hops, across)| Depth { hops, across });
    let Some(packing) = py.detach(|| pack(&hops, &trees, limit, roots_move)) else {
        return Ok(None);
    };
    let ints = |values: Vec<u32>| PyArray1::from_iter(py, values.into_iter().map(i64::from));
    let out = PyDict::new(py);
    out.set_item("parents", ints(packing.parents))?;
    out.set_item("levels", ints(packing.levels))?;
    out.set_item("busiest", PyArray1::from_vec(py, packing.busiest))?;
    out.set_item(
        "depths",
        packing.depths.iter().map(|depth| (depth.hops, depth.across)).collect::<Vec<_>>(),
    )?;
    Ok(Some(out))
}

fn read_trees(problem: &Bound<'_, PyAny>) -> PyResult<(HopTable, Vec<Tree>)> {
    let table = problem.getattr("hops")?;
    let hops = HopTable {
        ranks: table.getattr("ranks")?.extract()?,
        src: indices(&table, "src")?,
        dst: indices(&table, "dst")?,
        leaves_a_domain: column(&table, "leaves_a_domain")?,
        links: ragged(&table, "links")?,
        seconds: column(&table, "seconds")?,
    };
    let bytes_and_inward = column(problem, "bytes")?.into_iter().zip(column(problem, "inward")?);
    let trees: Vec<Tree> = (indices(problem, "root")?.into_iter().zip(bytes_and_inward))
        .map(|(root, (bytes, inward))| Tree { root, bytes, inward })
        .collect();
    Ok((hops, trees))
}

fn read_network(network: &Bound<'_, PyAny>) -> PyResult<Network> {
    let src = indices(network, "src")?;
    let dst = indices(network, "dst")?;
    let arcs = (src.into_iter().zip(dst).zip(indices(network, "link")?))
        .map(|((src, dst), link)| Arc { src, dst, link });
    Ok(Network::new(
        network.getattr("n_gpus")?.extract()?,
        network.getattr("n_nodes")?.extract()?,
        arcs.collect(),
        column(network, "bandwidth")?,
        column(network, "latency")?,
    ))
}

fn read_chunks(chunks: &Bound<'_, PyAny>) -> PyResult<Chunks> {
    Ok(Chunks {
        origin: indices(chunks, "origin")?,
        size: column(chunks, "size")?,
        turn: column(chunks, "turn")?,
        wanted: ragged(chunks, "wanted")?,
    })
}

fn read_params(params: &Bound<'_, PyAny>) -> PyResult<GreedyParams> {
    Ok(GreedyParams {
        seed: params.getattr("seed")?.extract()?,
        min_share: params.getattr("min_share")?.extract()?,
        local_rarity: params.getattr("local_rarity")?.extract()?,
        latency_weight: params.getattr("latency_weight")?.extract()?,
        shard_order_weight: params.getattr("shard_order_weight")?.extract()?,
    })
}

fn read_strategy(
    params: &Bound<'_, PyAny>,
    given: &Bound<'_, PyAny>,
    network: &Network,
) -> PyResult<Strategy> {
    if given.is_none() {
        return Ok(match params.getattr("passes")?.extract()? {
            0 => Strategy::Flood,
            passes => Strategy::Trees { passes },
        });
    }
    let paths = ragged(given, "arcs")?;
    let mut hops = SendHops::default();
    let times = column::<f64>(given, "not_before")?;
    let sends = (indices(given, "chunk")?.into_iter().zip(paths.rows()).zip(times))
        .map(|((chunk, path), not_before)| RoutedSend {
            chunk,
            hop: hops.number(network, path),
            not_before,
        })
        .collect();
    Ok(Strategy::Given { hops, sends })
}

fn write_plan(out: &Bound<'_, PyDict>, plan: &SendPlan) -> PyResult<()> {
    let ints = |values: &[u32]| {
        PyArray1::from_iter(out.py(), values.iter().map(|&value| i64::from(value)))
    };
    out.set_item("chunk", ints(&plan.chunk))?;
    out.set_item("hop", ints(&plan.hop))?;
    for (name, rows) in [
        ("arcs", &plan.hops.arcs),
        ("after_sent", &plan.after_sent),
        ("after_arrived", &plan.after_arrived),
    ] {
        out.set_item(name, (ints(rows.values()), ints(rows.offsets())))?;
    }
    out.set_item("time", plan.time)
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(greedy_sends, module)?)?;
    module.add_function(wrap_pyfunction!(least_tree_depth, module)?)?;
    module.add_function(wrap_pyfunction!(pack_trees, module)?)?;
    module.add_function(wrap_pyfunction!(tightest_cut, module)?)
}
