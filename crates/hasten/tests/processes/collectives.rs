use std::collections::BTreeMap;

use hasten::{DType, Error, Reduction, Tensor};

use super::*;

#[test]
fn tensors_are_reduced_broadcast_and_gathered() {
    let simulated = ["2 HASTEN_DEVICE=hpu HASTEN_SIMULATE=1", "2 HASTEN_DEVICE=mps HASTEN_SIMULATE=1 LOCAL_RANK=0"];
    in_jobs(&[&["1", "3"][..], &simulated].concat(), |settings| {
        let accelerator = join(&settings, |_| {});
        let (group, device) = (accelerator.group(), accelerator.device().device());
        let (rank, size) = (group.rank() as f32, group.size() as f32);
        let values = |tensor: Result<Tensor>| {
            assert_eq!(tensor.as_ref().unwrap().device(), device);
            tensor.unwrap().to_vec::<f32>().unwrap()
        };
        let own = Tensor::from_slice(&[rank, -rank], &[2], device).unwrap();
        let (last, sum) = (size - 1.0, size * (size - 1.0) / 2.0);
        assert_eq!(values(group.reduce(&own, Reduction::Sum)), [sum, -sum]);
        assert_eq!(values(group.reduce(&own, Reduction::Mean)), [last / 2.0, -last / 2.0]);
        assert_eq!(values(group.reduce(&own, Reduction::Min)), [0.0, -last]);
        assert_eq!(values(group.reduce(&own, Reduction::Max)), [last, 0.0]);
        assert_eq!(values(group.broadcast(&own, group.size() - 1)), [last, -last]);
        assert_eq!(values(Ok(own.clone())), [rank, -rank], "a collective changed its argument");
        assert_fails(group.broadcast(&own, 7), &["no rank 7"]);

        // Rank 0 has no rows at all.
        let rows = Tensor::full(&[group.rank(), 2], rank.into(), DType::F32, device).unwrap();
        let expected: Vec<f32> = (0..group.size()).flat_map(|rank| vec![rank as f32; 2 * rank]).collect();
        assert_eq!(values(group.gather(&rows)), expected);
        assert_eq!(group.gather(&rows.sum().unwrap()).unwrap().shape(), [group.size()]);
        if group.size() > 1 {
            assert_fails(group.gather(&rows.transpose(0, 1).unwrap()), &["rank 0 has float32 [2, 0]", "rank 1 has"]);
        }
    });
}

#[test]
fn tensors_are_sent_to_one_rank_and_exchanged_among_all() {
    in_jobs(&["3", "2 HASTEN_DEVICE=hpu HASTEN_SIMULATE=1"], |settings| {
        let accelerator = join(&settings, |_| {});
        let group = accelerator.group();
        let (rank, size) = (group.rank(), group.size());
        let device = accelerator.device().device();
        let filled = |rows: usize, value: usize| Tensor::full(&[rows, 2], value as f64, DType::F32, device).unwrap();

        // Each rank sends rank `to` as many rows, so rank 0 gets none.
        let parts: Vec<_> = (0..size).map(|to| filled(to, 10 * rank + to)).collect();
        let counts: Vec<_> = (0..size).collect();
        let received = group.all_to_all(&Tensor::cat(&parts, 0).unwrap(), &counts).unwrap();
        let expected: Vec<f32> = (0..size).flat_map(|from| vec![(10 * from + rank) as f32; 2 * rank]).collect();
        assert_eq!((received.device(), received.to_vec::<f32>().unwrap()), (device, expected));
        assert_fails(group.all_to_all(&filled(1, 0), &counts[..1]), &["a count of rows for each", "sends [0]"]);

        let last = size - 1;
        if rank == 0 {
            group.send(&filled(3, 7).transpose(0, 1).unwrap(), last).unwrap();
            group.send(&filled(1, 8), last).unwrap();
            assert_fails(group.send(&filled(1, 8), last), &["rank 0 sends float32 [1, 2]", "expects float32 [4, 2]"]);
        } else if rank == last {
            let first = group.receive(&filled(3, 0).transpose(0, 1).unwrap(), 0).unwrap();
            assert_eq!((first.device(), first.to_vec::<f32>().unwrap()), (device, vec![7.0; 6]));
            assert_eq!(group.receive(&filled(1, 0), 0).unwrap().to_vec::<f32>().unwrap(), [8.0; 2]);
            assert_fails(group.receive(&filled(4, 0), 0), &["rank 0 sends float32 [1, 2]", "expects float32 [4, 2]"]);
        }
        assert_fails(group.send(&filled(1, 0), rank), &["with itself"]);
        group.barrier().unwrap();
    });
}

#[test]
fn values_of_any_size_pass_whole_and_processes_act_together() {
    in_jobs(&["1", "3"], |settings| {
        let accelerator = join(&settings, |_| {});
        let (group, last) = (accelerator.group(), settings.ranks.size - 1);
        let of_rank = |rank: usize| BTreeMap::from([((rank, "é".repeat(rank * 1000)), f64::INFINITY)]);
        assert_eq!(group.gather_values(&of_rank(group.rank())).unwrap(), (0..=last).map(of_rank).collect::<Vec<_>>());
        assert_eq!(group.broadcast_value(&of_rank(group.rank()), last).unwrap(), of_rank(last));

        assert!(!group.check_trigger().unwrap());
        if group.rank() == last {
            group.set_trigger();
        }
        assert!(group.check_trigger().unwrap() && !group.check_trigger().unwrap());

        let cache = scratch().join(format!("cache-{last}"));
        let was_there = group.main_process_first(|| {
            let was_there = cache.exists();
            std::thread::sleep(std::time::Duration::from_millis(if group.is_main() { 200 } else { 0 }));
            Ok(std::fs::write(&cache, "").map(|()| was_there)?)
        });
        assert_eq!(was_there.unwrap(), !group.is_main());
        let fail_on = |rank| if group.rank() == rank { Err(Error::refused("no luck".to_owned())) } else { Ok(()) };
        for rank in [0, last] {
            assert_fails(group.main_process_first(|| fail_on(rank)), &["no luck"]);
        }
        group.barrier().unwrap();
    });
}

#[test]
fn evaluation_counts_each_example_once() {
    in_jobs(&["2", "3"], |settings| {
        let ids: Vec<usize> = (0..22).collect();
        let lone = alone(&settings);
        let whole = model::Net::new(&lone, false);
        for accelerator in [join(&settings, |_| {}), join(&settings, |it| it.sharding = hasten::Sharding::Full)] {
            let net = model::Net::new(&accelerator, false);
            for count in [0, 1, 7, 10, 22] {
                let own = accelerator.split_between_processes(&ids[..count]);
                assert!(own.len().abs_diff(count / settings.ranks.size) <= 1);
                assert_eq!(accelerator.gather_for_metrics(own.to_vec()).unwrap(), ids[..count]);
                let losses = |accelerator: &Accelerator, net: &model::Net| {
                    accelerator
                        .evaluate_all(&ids[..count], 1, |pass, ids| {
                            Ok(vec![(ids[0], net.loss(pass, ids)?.sum.item()?)])
                        })
                        .unwrap()
                };
                assert_eq!(losses(&accelerator, &net), losses(&lone, &whole));
            }
        }
    });
}

#[test]
#[cfg(target_os = "linux")]
fn a_group_has_one_worker_because_two_corrupt_the_heap() {
    in_jobs(&["2"], |settings| {
        // Not every PyTorch names its threads, so this counts those that a second group adds.
        let threads_with_another_group = || {
            let accelerator = join(&settings, |_| {});
            accelerator.group().barrier().unwrap();
            let threads = std::fs::read_dir("/proc/self/task").unwrap();
            (accelerator, threads.map(|thread| thread.unwrap().path()).collect::<Vec<_>>())
        };
        let (_first, before) = threads_with_another_group();
        let (_second, mut added) = threads_with_another_group();
        added.retain(|thread| !before.contains(thread));
        let names: Vec<_> = added.iter().map(|thread| std::fs::read_to_string(thread.join("comm"))).collect();
        assert_eq!(names.len(), 3, "expected the watch, Gloo's socket loop and one worker: {names:?}");
    });
}
