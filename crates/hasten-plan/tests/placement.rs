//! Device maps, for seeded random models and budgets.

use std::collections::HashMap;

use hasten_plan::placement::{Budgets, Module, Place, Plan, Strategy as Choice, Weight, parse_budgets};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const CHOICES: [Choice; 4] = [Choice::Auto, Choice::Balanced, Choice::BalancedLow0, Choice::Sequential];

/// Names each module and weight by its position. Equal storages are ties.
fn named(mut module: Module, name: &str) -> Module {
    let below = |part: String| if name.is_empty() { part } else { format!("{name}.{part}") };
    module.weights.iter_mut().enumerate().for_each(|(at, weight)| weight.name = below(format!("w{at}")));
    module.children =
        module.children.into_iter().enumerate().map(|(at, child)| named(child, &below(at.to_string()))).collect();
    name.clone_into(&mut module.name);
    module
}

fn module(storages: Vec<usize>, children: Vec<Module>, is_whole: bool, kept: u64) -> Module {
    let weight = |storage: usize| Weight { name: String::new(), storage, bytes: 1 + storage as u64 * 37 % 200 };
    let mut module = Module::default();
    (module.weights, module.children) = (storages.into_iter().map(weight).collect(), children);
    (module.is_whole, module.kept) = (is_whole, kept);
    module
}

fn models() -> impl Strategy<Value = Module> {
    let leaf =
        (vec(0..300_usize, 1..3), 0..10_u64).prop_map(|(storages, kept)| module(storages, Vec::new(), true, kept));
    let tree = leaf.prop_recursive(3, 30, 6, |child| {
        (vec(0..300_usize, 0..2), vec(child, 1..6), prop::bool::weighted(0.2))
            .prop_map(|(own, children, is_whole)| module(own, children, is_whole, 0))
    });
    vec(tree, 1..6).prop_map(|children| named(module(vec![0], children, false, 0), ""))
}

fn budgets() -> impl Strategy<Value = Budgets> {
    (vec(0..1500_u64, 0..4), 0..2500_u64, any::<bool>()).prop_map(|(devices, cpu, has_disk)| {
        let devices = devices.into_iter().enumerate().map(|(number, bytes)| (Place::Device(number), bytes));
        devices.chain([(Place::Cpu, cpu)]).chain(has_disk.then_some((Place::Disk, u64::MAX))).collect()
    })
}

fn whole_modules(module: &Module) -> Vec<&Module> {
    if module.is_whole { vec![module] } else { module.children.iter().flat_map(whole_modules).collect() }
}

/// Checks the plan from its map alone, and gives the bytes of weights in each place.
fn check(model: &Module, plan: &Plan, budgets: &Budgets, activations: u64) -> HashMap<Place, u64> {
    let (mut homes, mut weights) = (HashMap::new(), HashMap::<Place, u64>::new());
    for Weight { name, storage, bytes } in model.all_weights() {
        let covering = plan
            .map
            .0
            .iter()
            .filter(|(entry, _)| entry.is_empty() || format!("{name}.").starts_with(&format!("{entry}.")));
        let [(_, place)] = covering.collect::<Vec<_>>()[..] else {
            panic!("{name} is not placed once: {:?}", plan.map)
        };
        match homes.insert(storage, place) {
            Some(earlier) => assert_eq!(earlier, place, "a tie is cut at {name}"),
            None => *weights.entry(*place).or_default() += bytes,
        }
    }
    let main = *budgets.keys().next().unwrap();
    let mut used = weights.clone();
    let runner = |place| if matches!(place, Place::Device(_)) { place } else { main };
    let mut visitor = 0;
    for module in whole_modules(model) {
        let own: HashMap<_, _> = module.all_weights().iter().map(|weight| (weight.storage, weight.bytes)).collect();
        let place = *homes[own.keys().next().unwrap()];
        assert!(own.keys().all(|storage| *homes[storage] == place), "{} is split", module.name);
        *used.entry(runner(place)).or_default() += module.kept;
        visitor = visitor.max(if runner(place) == place { 0 } else { own.values().sum() });
    }
    *used.entry(main).or_default() += visitor;
    for (place, bytes) in used {
        assert!(
            bytes + if runner(place) == place { activations } else { 0 } <= budgets[&place],
            "{place} is over: {plan}"
        );
    }
    weights
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_plan_is_within_its_budgets_or_names_one_that_would_do(model in models(), mut budgets in budgets(), activations in 0..100_u64, choice in 0..4_usize) {
        let plan = Plan::new(&model, &budgets, activations, &CHOICES[choice]).unwrap_or_else(|refusal| {
            let enough = refusal.split(" bytes in all").next().unwrap().rsplit('(').next().unwrap();
            *budgets.values_mut().next().unwrap() = enough.parse().unwrap();
            Plan::new(&model, &budgets, activations, &CHOICES[choice]).unwrap()
        });
        check(&model, &plan, &budgets, activations);
        let again = Plan::new(&model, &budgets, activations, &Choice::Explicit(plan.map.clone())).unwrap();
        prop_assert_eq!(again.loads, plan.loads);
    }

    /// The budgets are exactly what some cut of the model into consecutive runs needs.
    #[test]
    fn nothing_is_on_disk_when_all_would_fit(model in models(), shares in vec(100..1500_u64, 0..4), choice in 0..4_usize) {
        let roomy = shares.iter().enumerate().map(|(number, bytes)| (Place::Device(number), *bytes));
        let mut budgets: Budgets = roomy.chain([(Place::Device(9), u64::MAX)]).collect();
        let loads = Plan::new(&model, &budgets, 20, &Choice::Sequential).unwrap().loads;
        budgets = loads.into_iter().map(|(place, load)| (place, load.total())).chain([(Place::Cpu, 500), (Place::Disk, u64::MAX)]).collect();
        let weights = check(&model, &Plan::new(&model, &budgets, 20, &CHOICES[choice]).unwrap(), &budgets, 20);
        prop_assert!(!weights.contains_key(&Place::Disk));
    }
}

fn layers(sizes: &[u64]) -> Module {
    let layer = |(storage, bytes): (usize, &u64)| {
        let mut layer = Module::default();
        layer.weights.push(Weight { name: String::new(), storage, bytes: *bytes });
        layer
    };
    named(module(Vec::new(), sizes.iter().enumerate().map(layer).collect(), false, 0), "layers")
}

fn plan(model: &Module, budgets: &str, choice: &str) -> Result<Plan, String> {
    Plan::new(model, &parse_budgets(budgets)?, 0, &choice.parse()?)
}

#[test]
fn each_strategy_has_its_shape() {
    let places = |sizes: &[u64], budgets: &str, choice: &str| {
        let map = plan(&layers(sizes), budgets, choice).unwrap().map;
        (0..sizes.len())
            .map(|layer| map.place_of(&format!("layers.{layer}")).unwrap().to_string())
            .collect::<Vec<_>>()
            .join(" ")
    };
    let six = [400; 6];
    assert_eq!(places(&six, "0=1200,1=1200,disk=1TB", "sequential"), "0 0 0 1 1 1");
    assert_eq!(places(&six, "0=2000,1=9000", "sequential"), "0 0 0 0 0 1");
    assert_eq!(places(&six, "0=2000,1=9000", "auto"), "0 0 0 1 1 1");
    assert_eq!(places(&six, "0=9000,1=9000", "auto"), "0 0 0 0 0 0");
    assert_eq!(places(&six, "0=9000,1=9000,2=9000", "balanced"), "0 0 1 1 2 2");
    assert_eq!(places(&six, "0=9000,1=9000,2=9000", "balanced_low_0"), "1 1 1 2 2 2");
    assert_eq!(places(&six, "0=9000,1=1600", "balanced_low_0"), "0 0 1 1 1 1");
    assert_eq!(places(&six, "0=1600,cpu=1200,disk=1TB", "auto"), "0 0 cpu disk disk disk");
    assert_eq!(places(&[300, 300, 700, 700], "0=1000,1=1000,cpu=9000,disk=1TB", "sequential"), "1 0 0 1");
    let words = plan(&layers(&six), "cpu=1600,disk=1TB", "auto").unwrap().to_string();
    assert!(
        words.contains("0.8 kB of weights (layers.0-1), 0.8 kB for offloaded") && words.contains("(layers.2-5)"),
        "{words}"
    );
}

#[test]
fn what_cannot_be_done_is_named() {
    let refusal = |budgets: &str, choice: &str| plan(&layers(&[400; 6]), budgets, choice).unwrap_err();
    assert!(refusal("cpu=500,disk=1TB", "auto").contains("cpu needs 0.3 kB more"));
    assert!(refusal("0=1000,cpu=9000", "=0").contains("device 0 needs 1.4 kB more"));
    assert!(refusal("cpu=9000", r#"{"layers.0": "cpu"}"#).contains("leaves out `layers.1.w0`"));
    assert!(refusal("cpu=9000", "=cpu,layer=disk").contains("names `layer`"));
    assert!(refusal("gpu=1GB", "auto").contains("not a place"));
}
