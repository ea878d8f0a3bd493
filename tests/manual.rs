//! Compiles and runs the code in the README and the manual.

#[cfg(all(doctest, feature = "grpc", feature = "metrics", feature = "redis", feature = "reqwest"))]
#[doc = include_str!("../README.md")]
#[doc = include_str!("../docs/behaviour.md")]
#[doc = include_str!("../docs/cache.md")]
#[doc = include_str!("../docs/clients.md")]
#[doc = include_str!("../docs/cold-start.md")]
#[doc = include_str!("../docs/fleet.md")]
#[doc = include_str!("../docs/grpc.md")]
#[doc = include_str!("../docs/keyed.md")]
#[doc = include_str!("../docs/monitoring.md")]
#[doc = include_str!("../docs/http.md")]
struct Manual;

/// On docs.rs, a link between two pages works only if `src/manual/links.md` redefines it.
#[test]
fn every_link_between_pages_works_on_docs_rs() {
    let (links, mut count) = (include_str!("../src/manual/links.md"), 0);
    let pages = include_str!("../src/manual/mod.rs").split("../../").skip(1);
    for page in pages.filter_map(|rest| rest.split('"').next()) {
        let text =
            std::fs::read_to_string(format!("{}/../{page}", env!("CARGO_MANIFEST_DIR"))).unwrap();
        for target in text.split("](").skip(1).filter_map(|rest| rest.split(')').next()) {
            assert!(!target.contains(".md"), "{page} must link to {target} by reference");
        }
        for (label, _) in text.lines().filter_map(|line| line.split_once("]: ")) {
            assert!(links.contains(&format!("{label}]: ")), "{label}] of {page}");
            count += 1;
        }
    }
    assert!(count > 10);
}

/// Makes a run without every feature say what it leaves out.
#[cfg(not(all(feature = "grpc", feature = "metrics", feature = "redis", feature = "reqwest")))]
#[test]
#[ignore = "gRPC, Redis, reqwest, metrics and the manual need `--all-features`; `tests/run` runs them all"]
fn the_optional_features() {
    panic!("turn on the features `grpc`, `metrics`, `redis` and `reqwest`");
}
