//! `Vary` (RFC 9111, 4.1).

use tokio::time::Instant;

use crate::site::*;

fn echoing(name: &'static str, headers: Headers<'static>) -> Site {
    Site::new(usual().trust_vary(), move |_, request| {
        response(200, headers, text(&request.headers, name))
    })
}

#[tokio::test(start_paused = true)]
async fn a_gzip_leader_and_brotli_waiters_make_two_calls() {
    for headers in [&[("vary", "Accept-Encoding")], &[("content-encoding", "x")]] {
        let site = echoing("accept-encoding", headers);
        let codings = [["gzip"].as_slice(), &["br"; 10]].concat();
        for _ in 0..2 {
            let got = site
                .all(codings.iter().map(|coding| request("/", &[("accept-encoding", coding)])))
                .await;
            assert_eq!((bodies(&got), site.calls()), (codings.clone(), 2));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn excluded_waiters_regroup_in_parallel_even_when_nothing_is_stored() {
    let site = Site::new(strict(), |_, request| {
        response(200, &[("vary", "user-agent")], text(&request.headers, "user-agent"))
    });
    let agents: Vec<_> = (0..200).map(|n| (n % 20).to_string()).collect();
    for (calls, time) in [(20, 2 * WORK), (40, WORK)] {
        let began = Instant::now();
        let got = site.all(agents.iter().map(|agent| request("/", &[("user-agent", agent)]))).await;
        assert_eq!(bodies(&got), agents);
        assert_eq!((site.calls(), began.elapsed()), (calls, time));
    }
}

#[tokio::test(start_paused = true)]
async fn variants_match_on_every_named_header_and_no_other() {
    let stored: Headers = &[("x-a", "1, 2"), ("accept-language", "en-GB, de;q=0.5")];
    let cases: &[(Headers, bool)] = &[
        (&[("accept-language", "en-GB, de;q=0.5"), ("x-a", "1, 2"), ("x-other", "1")], true),
        (
            &[
                ("x-a", "1"),
                ("x-a", "2"),
                ("accept-language", "EN-gb"),
                ("accept-language", "de ; q=0.5"),
            ],
            true,
        ),
        (&[("x-a", "1, 3"), stored[1]], false),
        (&[stored[0], ("accept-language", "de")], false),
        (&[stored[0]], false),
        (&[stored[0], stored[1], ("x-b", "")], false),
    ];
    for (headers, matches) in cases {
        let site = echoing("x-a", &[("vary", " X-A,, Accept-Language"), ("vary", "x-b, x-a")]);
        site.send("/", stored).await;
        assert_eq!(site.send("/", headers).await.cache_status() == "hit", *matches, "{headers:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_default_response_without_vary_does_not_displace_the_variants() {
    let site = Site::new(usual().trust_vary(), |_, request| {
        match text(&request.headers, "x-a").as_str() {
            "" => response(200, &[], "default"),
            value => response(200, &[("vary", "x-a")], value.to_owned()),
        }
    });
    for _ in 0..2 {
        assert_eq!(site.send("/", &[("x-a", "1")]).await.body, "1");
        assert_eq!(site.get().await.body, "default");
    }
    assert_eq!(site.calls(), 2);
}

#[tokio::test(start_paused = true)]
async fn an_origin_that_never_settles_on_its_variants_makes_no_long_queue() {
    let site = Site::new(usual(), |call, request| {
        response(
            200,
            &[("vary", &format!("user-agent, x-{call}"))],
            text(&request.headers, "user-agent"),
        )
    });
    let agents: Vec<_> = (0..50).map(|n| (n % 5).to_string()).collect();
    let began = Instant::now();
    let got = site.all(agents.iter().map(|agent| request("/", &[("user-agent", agent)]))).await;
    assert_eq!(bodies(&got), agents);
    assert!(began.elapsed() <= 5 * WORK);
}

#[tokio::test(start_paused = true)]
async fn a_url_may_have_100_000_variants() {
    let site = Site::new(strict().ttl(secs(99_999)), |_, request| {
        response(200, &[("vary", "user-agent")], text(&request.headers, "user-agent"))
    });
    for agent in (0..100_000).chain(0..100_000).map(|n| n.to_string()) {
        assert_eq!(site.send("/", &[("user-agent", &agent)]).await.body, agent);
    }
    assert_eq!(site.calls(), 100_000);
    site.guard.invalidate_path("/").await.unwrap();
    assert_eq!(site.send("/", &[("user-agent", "99999")]).await.cache_status(), "fwd=miss; stored");
}

#[tokio::test(start_paused = true)]
async fn letter_case_and_spaces_tell_most_variants_apart() {
    let site = echoing("x-user", &[("vary", "x-user")]);
    for user in ["ann", "Ann", "a nn"] {
        assert_eq!(site.send("/", &[("x-user", user)]).await.body, user);
    }
}

#[tokio::test(start_paused = true)]
async fn a_leader_that_is_overtaken_gets_no_other_variant() {
    let guard = usual().trust_vary().fill_timeout(WORK / 2);
    let site = Site::new(guard, |_, request| {
        response(200, &[("vary", "x-user")], text(&request.headers, "x-user"))
    });
    let got = site.all(["ann", "bob"].map(|user| request("/", &[("x-user", user)]))).await;
    assert_eq!(bodies(&got), ["ann", "bob"]);
}

#[tokio::test(start_paused = true)]
async fn an_older_call_never_overwrites_a_newer_one() {
    // The second and third calls are for two variants, and both turn out to be a third.
    let site = Site::new(usual(), |call, _| {
        let body = slow_body(if call == 2 { WORK } else { WORK / 10 }, format!("v{call}"));
        response(200, &[("vary", if call == 1 { "user-agent" } else { "referer" })], body)
    });
    site.get().await;
    site.all(["a", "b"].map(|agent| request("/", &[("user-agent", agent)]))).await;
    assert_eq!(site.get().await.body, "v3");
}
