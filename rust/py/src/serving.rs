//! Bindings of the loop over requests, and of the time of one step.

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray2};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use railsim_core::serving::{
    Batch, Curve, Policy, Pool, PoolUsage, ReplicaCosts, RequestDemands, Requests, StepCosts, serve,
};

use crate::columns::{InputError, column, indices};
use crate::signals::Signals;

type Object<'py> = Bound<'py, PyAny>;

/// Reads a `railsim.serving.traffic.Curves`, which has one curve for each row of its seconds.
fn read_curves(owner: &Object, name: &str) -> PyResult<Vec<Curve>> {
    let curves = owner.getattr(name)?;
    let counts: Vec<f64> = column(&curves, "counts")?;
    let seconds: PyReadonlyArray2<f64> = curves.getattr("seconds")?.extract()?;
    let rows = seconds.as_array();
    let curves: Option<_> =
        rows.outer_iter().map(|row| Curve::new(counts.clone(), row.to_vec())).collect();
    curves.ok_or_else(|| {
        InputError::new_err(format!(
            "{name} needs at least two counts that rise, with a time for each."
        ))
    })
}

/// Reads a `railsim.serving.steps.StepCosts`.
fn read_costs(costs: &Object) -> PyResult<(StepCosts, Vec<ReplicaCosts>)> {
    let number = |name: &str| costs.getattr(name)?.extract::<f64>();
    let shared = StepCosts {
        workers: costs.getattr("workers")?.extract()?,
        dense: read_curves(costs, "dense")?.remove(0),
        head: read_curves(costs, "head")?.remove(0),
        experts: read_curves(costs, "experts")?.remove(0),
        waits_for_busiest_worker: costs.getattr("waits_for_busiest_worker")?.extract()?,
        host_decoding: number("host_decoding")?,
        host_prompt: number("host_prompt")?,
        host_request: number("host_request")?,
    };
    let slowdown: Vec<f64> = column(costs, "slowdown")?;
    let send_latency: Vec<f64> = column(costs, "send_latency")?;
    let send_per_byte: Vec<f64> = column(costs, "send_per_byte")?;
    let decoding = read_curves(costs, "decoding_traffic")?.into_iter();
    let replicas = decoding.zip(read_curves(costs, "prompt_traffic")?).enumerate().map(
        |(replica, (decoding_traffic, prompt_traffic))| ReplicaCosts {
            slowdown: slowdown[replica],
            decoding_traffic,
            prompt_traffic,
            send_latency: send_latency[replica],
            send_per_byte: send_per_byte[replica],
        },
    );
    Ok((shared, replicas.collect()))
}

/// Reads a `railsim.serving.playback.LoadedPool`.
fn read_pool(pool: &Object) -> PyResult<Pool> {
    let demands = pool.getattr("demands")?;
    let policy = pool.getattr("policy")?;
    let bytes = |name: &str| -> PyResult<Vec<u64>> {
        Ok(column::<i64>(&demands, name)?.into_iter().map(i64::unsigned_abs).collect())
    };
    let (costs, replicas) = read_costs(&pool.getattr("costs")?)?;
    Ok(Pool {
        demands: RequestDemands {
            prompt_tokens: indices(&demands, "prompt_tokens")?,
            prompt_attention: column(&demands, "prompt_attention")?,
            step_attention: column(&demands, "step_attention")?,
            prompt_bytes: bytes("prompt_bytes")?,
            step_bytes: bytes("step_bytes")?,
        },
        policy: Policy {
            step_tokens: policy.getattr("step_tokens")?.extract()?,
            max_batch: policy.getattr("max_batch")?.extract()?,
            cache_bytes: policy.getattr("cache_bytes")?.extract()?,
            decode_tokens: policy.getattr("decode_tokens")?.extract()?,
            mixes_prompts: policy.getattr("mixes_prompts")?.extract()?,
            reserved_share: policy.getattr("reserved_share")?.extract()?,
        },
        costs,
        replicas,
    })
}

fn usage_of<'py>(py: Python<'py>, usage: &PoolUsage) -> PyResult<Bound<'py, PyDict>> {
    let time = &usage.time;
    let seconds = PyDict::new(py);
    let fields = PyDict::new(py);
    seconds.set_item("dense", time.dense)?;
    seconds.set_item("attention", time.attention)?;
    seconds.set_item("experts", time.experts)?;
    seconds.set_item("network", time.network)?;
    seconds.set_item("host", time.host)?;
    fields.set_item("seconds", seconds)?;
    fields.set_item("peak_bytes", usage.peak_bytes)?;
    fields.set_item("preemptions", usage.preemptions)?;
    Ok(fields)
}

/// Serves the requests, and returns the fields of a `railsim.serving.playback.Outcome`.
#[pyfunction]
fn serve_requests<'py>(
    requests: &Object<'py>,
    decode: &Object<'py>,
    prefill: Option<&Object<'py>>,
) -> PyResult<Bound<'py, PyDict>> {
    let py = requests.py();
    let requests = Requests {
        arrival: column(requests, "arrival")?,
        intake: column(requests, "intake")?,
        steps: indices(requests, "steps")?,
        clients: requests.getattr("clients")?.extract()?,
    };
    let decode = read_pool(decode)?;
    let prefill = prefill.map(read_pool).transpose()?;
    let mut signals = Signals::new();
    let outcome =
        py.detach(|| serve(&requests, &decode, prefill.as_ref(), || signals.keep_going()));
    signals.raised?;
    let outcome = outcome.expect("only a signal stops the loop");
    let fields = PyDict::new(py);
    fields.set_item("arrival", outcome.arrival.into_pyarray(py))?;
    fields.set_item("first_token", outcome.first_token.into_pyarray(py))?;
    fields.set_item("finish", outcome.finish.into_pyarray(py))?;
    fields.set_item("replica", outcome.replica.into_pyarray(py))?;
    let usage: PyResult<Vec<_>> = outcome.usage.iter().map(|usage| usage_of(py, usage)).collect();
    fields.set_item("usage", usage?)?;
    Ok(fields)
}

/// Returns, for each replica, the seconds of a step in which all its workers have the same batch.
#[pyfunction]
fn serving_step_seconds<'py>(
    costs: &Object<'py>,
    batch: &Object<'py>,
) -> PyResult<Bound<'py, PyArray1<f64>>> {
    let (shared, replicas) = read_costs(costs)?;
    let batch = Batch {
        tokens: batch.getattr("tokens")?.extract()?,
        requests: batch.getattr("requests")?.extract()?,
        attention: batch.getattr("attention")?.extract()?,
        has_prompt: batch.getattr("has_prompt")?.extract()?,
    };
    let seconds =
        |replica| shared.time(replica, std::iter::repeat_n(batch, shared.workers)).total();
    Ok(replicas.iter().map(seconds).collect::<Vec<_>>().into_pyarray(costs.py()))
}

pub fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(serve_requests, module)?)?;
    module.add_function(wrap_pyfunction!(serving_step_seconds, module)?)
}
