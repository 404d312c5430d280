//! Finding rank 0's store, and meeting the other ranks there before any group exists.

use std::time::{Duration, Instant};

use hasten_hardware::Host;
use hasten_hardware::internal::Scheduler;
use hasten_plan::Ranks;
use hasten_torch::internal::{Rendezvous, Store};

use super::agreement::compare_facts;
use super::blame::list_ranks;
use crate::{Error, Problem, Remedy, Result, refuse};

/// Where the store is, from a launcher's variables or else a scheduler's.
pub(super) fn find_rendezvous(host: &Host, ranks: &Ranks, timeout: Duration) -> Result<Rendezvous> {
    let scheduler = Scheduler::find(host);
    let variable = |name| host.variable(name).filter(|value| !value.is_empty());
    // `ranks.local_size` cannot tell, since it is the whole size where nothing states it.
    let is_on_one_machine = match variable("LOCAL_WORLD_SIZE") {
        Some(local_size) => local_size.parse() == Ok(ranks.size),
        None => scheduler.as_ref().is_some_and(|it| it.tasks == ranks.size && it.is_on_one_machine(host)),
    };
    let has_agent_store = variable("TORCHELASTIC_USE_AGENT_STORE") == Some("True");
    let master = match variable("MASTER_ADDR") {
        Some(named) if has_agent_store || !is_on_one_machine => Some(named),
        _ if is_on_one_machine || ranks.local_size == ranks.size => Some("127.0.0.1"),
        _ => scheduler.as_ref().and_then(|scheduler| scheduler.master.as_deref()),
    };
    let port = match variable("MASTER_PORT") {
        Some(port) => port.parse().ok().filter(|port| *port != 0),
        None => scheduler.as_ref().and_then(Scheduler::port),
    };
    let (Some(master), Some(port)) = (master, port) else {
        refuse!(
            "{} is {}, so MASTER_ADDR and MASTER_PORT must name rank 0's machine and a free port on it",
            ranks.size_variable,
            ranks.size
        );
    };
    Ok(Rendezvous {
        rank: ranks.rank,
        size: ranks.size,
        master: master.to_owned(),
        port,
        serves: ranks.rank == 0 && !has_agent_store,
        is_on_one_machine,
        interface: variable("GLOO_SOCKET_IFNAME").and_then(|names| names.split(',').next()).map(str::to_owned),
        timeout,
    })
}

/// Waits until every rank has left its facts in the store, and compares them.
pub(super) fn wait_for_all(store: &Store, rendezvous: &Rendezvous, prefix: &str, facts: &[String]) -> Result<()> {
    let Rendezvous { rank, size, timeout, .. } = *rendezvous;
    let counter_key = format!("{prefix}/joined");
    let facts_key = |rank: usize| format!("{prefix}/facts/{rank}");
    if store.add(&format!("{prefix}/claims/{rank}"), 1)? > 1 {
        refuse!("two processes are rank {rank}. Give each its own RANK, and each job its own MASTER_PORT.");
    }
    store.set(&facts_key(rank), &facts.join("\n"))?;
    store.add(&counter_key, 1)?;

    let started = Instant::now();
    while store.add(&counter_key, 0)? < size as i64 {
        if started.elapsed() > timeout {
            let absent: Vec<_> = (0..size).filter(|rank| matches!(store.get(&facts_key(*rank)), Ok(None))).collect();
            let cause = format!(
                "{} did not join the job within {} s. Check that all {size} processes have started.",
                list_ranks(&absent),
                timeout.as_secs_f64()
            );
            return Err(Error::Collective(Problem::new(cause, Remedy::RaiseTimeout)));
        }
        std::thread::sleep((started.elapsed() / 10).clamp(Duration::from_millis(2), Duration::from_millis(500)));
    }

    // Rank 0 looks at all the others, so that it too knows why the job cannot begin.
    let other_ranks = if rank == 0 { 1..size } else { 0..1 };
    for other_rank in other_ranks {
        if let Some(text) = store.get(&facts_key(other_rank))? {
            let other_facts: Vec<_> = text.lines().map(str::to_owned).collect();
            compare_facts(rank, facts, other_rank, &other_facts)?;
        }
    }
    Ok(())
}
