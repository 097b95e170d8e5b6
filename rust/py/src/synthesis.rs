//! Schedule synthesis, and the bounds from flows.

use std::time::Instant;

use numpy::PyArray1;
use pyo3::prelude::*;
use pyo3::types::PyDict;
use railsim_core::bounds::cuts;
use railsim_core::bounds::lengths::{PairBytes, good_lengths, proven_by};
use railsim_core::graph::{Arc, Network};
use railsim_core::synthesis::packing::{Depth, HopTable, Tree, least_depth, pack};
use railsim_core::synthesis::{
    Chunks, Failure, GreedyParams, Hops, Plan, RoutedSend, Strategy, synthesize,
};

use crate::columns::{column, indices, ragged};
use crate::signals::Signals;

const CALLS_BETWEEN_LOOKS: u32 = 16;

/// Plans a `railsim.synthesis.greedy.Attempt`. The answer is empty if its seconds ran out, and has
/// only `no_route` if a chunk cannot get where it is wanted.
#[pyfunction]
fn greedy_sends<'py>(problem: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyDict>> {
    let (py, mut network) = (problem.py(), read_network(&problem.getattr("network")?)?);
    let chunks = read_chunks(&problem.getattr("chunks")?)?;
    let params = problem.getattr("params")?;
    if params.getattr("channels")?.extract()? {
        network = network.in_channels();
    }
    let strategy = read_strategy(&params, &problem.getattr("given")?, &network)?;
    let (params, seconds) = (read_params(&params)?, problem.getattr("seconds")?.extract::<f64>()?);
    let (began, mut calls, mut signals) = (Instant::now(), 0u32, Signals::new());
    let mut keep_going = || {
        calls = calls.wrapping_add(1);
        if !calls.is_multiple_of(CALLS_BETWEEN_LOOKS) {
            return true;
        }
        signals.keep_going() && began.elapsed().as_secs_f64() < seconds
    };
    let planned = py.detach(|| synthesize(&network, &chunks, strategy, &params, &mut keep_going));
    signals.raised?;
    let out = PyDict::new(py);
    match planned {
        Ok(plan) => write_plan(&out, &plan)?,
        Err(Failure::NoRoute { src, dst }) => out.set_item("no_route", (src, dst))?,
        Err(Failure::Stopped) => {}
    }
    Ok(out)
}

/// The `time` of a `railsim.engine.flow_bounds.Spread` or `Pairs`.
#[pyfunction]
fn tightest_cut<'py>(problem: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyDict>> {
    let (py, network) = (problem.py(), read_network(&problem.getattr("network")?)?);
    let ranks = indices(problem, "ranks")?;
    let time = if problem.hasattr("supply")? {
        let supply = column::<f64>(problem, "supply")?;
        py.detach(|| cuts::tightest_cut(&network, &supply, &ranks))
    } else {
        let (bytes, rounds) = (column(problem, "bytes")?, problem.getattr("rounds")?.extract()?);
        let intact = read_network(&problem.getattr("intact")?)?;
        let demand = PairBytes { ranks: &ranks, bytes: &bytes };
        py.detach(|| proven_by(&network, &demand, &good_lengths(&intact, &demand, rounds)))
    };
    let out = PyDict::new(py);
    out.set_item("time", time)?;
    Ok(out)
}

/// The hops, and those of them across domains, that the trees of a `packing.Problem` need at least.
#[pyfunction]
fn least_tree_depth(problem: &Bound<'_, PyAny>) -> PyResult<Option<(u32, u32)>> {
    let (hops, trees) = read_trees(problem)?;
    let depth = problem.py().detach(|| least_depth(&hops, &trees));
    Ok(depth.map(|depth| (depth.hops, depth.across)))
}

/// The trees of a `packing.Problem`, if its hops join all ranks.
#[pyfunction]
#[pyo3(signature = (problem, limit))]
fn pack_trees<'py>(
    problem: &Bound<'py, PyAny>,
    limit: Option<(u32, u32)>,
) -> PyResult<Option<Bound<'py, PyDict>>> {
    let (py, (hops, trees)) = (problem.py(), read_trees(problem)?);
    let roots_move = problem.getattr("roots_move")?.extract()?;
    let limit = limit.map(|(hops, across)| Depth { hops, across });
    let Some(packing) = py.detach(|| pack(&hops, &trees, limit, roots_move)) else {
        return Ok(None);
    };
    let whole = |values: Vec<u32>| PyArray1::from_iter(py, values.into_iter().map(i64::from));
    let out = PyDict::new(py);
    out.set_item("parents", whole(packing.parents))?;
    out.set_item("levels", whole(packing.levels))?;
    out.set_item("busiest", PyArray1::from_vec(py, packing.busiest))?;
    out.set_item(
        "depths",
        packing.depths.iter().map(|one| (one.hops, one.across)).collect::<Vec<_>>(),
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
    let figures = column(problem, "bytes")?.into_iter().zip(column(problem, "inward")?);
    let trees: Vec<Tree> = (indices(problem, "root")?.into_iter().zip(figures))
        .map(|(root, (bytes, inward))| Tree { root, bytes, inward })
        .collect();
    Ok((hops, trees))
}

fn read_network(network: &Bound<'_, PyAny>) -> PyResult<Network> {
    let (src, dst) = (indices(network, "src")?, indices(network, "dst")?);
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
        least_share: params.getattr("least_share")?.extract()?,
        local_rarity: params.getattr("local_rarity")?.extract()?,
        haste: params.getattr("haste")?.extract()?,
        pace: params.getattr("pace")?.extract()?,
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
    let (paths, mut hops) = (ragged(given, "arcs")?, Hops::default());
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

fn write_plan(out: &Bound<'_, PyDict>, plan: &Plan) -> PyResult<()> {
    let ints = |values: &[u32]| PyArray1::from_iter(out.py(), values.iter().map(|&v| i64::from(v)));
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
