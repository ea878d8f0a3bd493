//! One caller's answer never reaches another, with the usual middleware around the guard.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use axum::body::Body;
use axum::extract::{ConnectInfo, Path, Request};
use axum::middleware::{Next, from_fn};
use axum::response::Redirect;
use axum::routing::get;
use axum::{Extension, Router};
use http::{HeaderMap, StatusCode, Uri};
use tokio::time::sleep;
use tower_http::catch_panic::CatchPanicLayer;
use tower_sessions::{MemoryStore, Session, SessionManagerLayer};
use tower_stampede::{Builder, Http};

use crate::log::lines_during;
use crate::site::*;

#[derive(Clone)]
struct User(String);

fn default_and_public() -> [Builder<Http>; 2] {
    [readme(), readme().public()]
}

/// Asserts that `count` users, at once and then in turn, each get their own name.
async fn assert_each_their_own(app: &Router, count: usize) {
    let names: Vec<_> = (0..count).map(|number| format!("user{number}")).collect();
    let from = |name: &String| request("/me", &[("authorization", name)]);
    assert_eq!(bodies(&ask_all(app, names.iter().map(from)).await), names);
    for name in &names {
        assert_eq!(&ask(app, from(name)).await.body, name);
    }
}

fn take_token(request: &mut Request) -> String {
    request.headers_mut().remove("authorization").unwrap().to_str().unwrap().to_owned()
}

async fn token_to_extension(mut request: Request, next: Next) -> axum::response::Response {
    let user = User(take_token(&mut request));
    request.extensions_mut().insert(user);
    next.run(request).await
}

fn user_pages(guard: Builder<Http>) -> Router {
    let me = async |Extension(user): Extension<User>| slowly(user.0).await;
    Router::new().route("/me", get(me)).layer(guard.build()).layer(from_fn(token_to_extension))
}

#[tokio::test(start_paused = true)]
async fn a_user_in_an_extension_gets_their_own_page() {
    let hidden = [readme().hide_extension::<User>(), readme().public().hide_extension::<User>()];
    let keyed = readme().add_to_key(|it| it.extensions.get::<User>().map(|user| user.0.clone()));
    for guard in default_and_public().into_iter().chain(hidden).chain([keyed]) {
        assert_each_their_own(&user_pages(guard), 200).await;
    }
}

#[tokio::test(start_paused = true)]
async fn an_unknown_extension_is_named_at_the_first_request() {
    let app = user_pages(readme());
    let lines = lines_during(async {
        for _ in 0..3 {
            let got = ask(&app, request("/me", &[("authorization", "secret")])).await;
            assert_eq!(got.cache_status(), "fwd=bypass; detail=extension");
        }
    });
    let (lines, cure) = (lines.await, ".hide_extension::<http::leaks::User>()");
    assert!(
        matches!(&lines[..], [line] if line.contains(cure) && !line.contains("secret")),
        "{lines:?}"
    );
}

#[tokio::test(start_paused = true)]
async fn a_route_that_needs_what_was_taken_off_is_named_once() {
    let app = user_pages(readme().hide_extension::<User>());
    let lines = lines_during(assert_each_their_own(&app, 5)).await;
    let names_both = |line: &str| line.contains("`/me`") && line.contains("`http::leaks::User`");
    assert!(
        matches!(&lines[..], [line] if names_both(line) && !line.contains("user0")),
        "{lines:?}"
    );
}

/// A form whose token is kept in a real session, beside a page that needs none.
fn forms(guard: Builder<Http>, offers: Counter) -> Router {
    let tokens = Counter::default();
    let show = async move |session: Session| {
        let token = tokens.next().to_string();
        session.insert("token", &token).await.unwrap();
        slowly(token).await
    };
    let submit = async |session: Session, token: String| {
        (session.get::<String>("token").await.unwrap() == Some(token)).to_string()
    };
    Router::new()
        .route("/form", get(show).post(submit))
        .route("/offers", get(async move || slowly(offers.next().to_string()).await))
        .layer(guard.build())
        .layer(SessionManagerLayer::new(MemoryStore::default()))
}

fn without_sessions(guard: Builder<Http>) -> Builder<Http> {
    guard.hide_extension::<Session>().hide_extension::<tower_cookies::Cookies>()
}

#[tokio::test(start_paused = true)]
async fn every_form_with_a_token_in_its_session_is_accepted() {
    let by_tenant = readme().add_to_key(|_| Some("tenant"));
    let hidden = default_and_public().map(without_sessions);
    for guard in default_and_public().into_iter().chain(hidden).chain([by_tenant]) {
        let app = forms(guard, Counter::default());
        for _round in 0..2 {
            for form in ask_all(&app, (0..200).map(|_| request("/form", &[]))).await {
                let cookie = form.header("set-cookie");
                let post = request("POST /form", &[("cookie", cookie.split(';').next().unwrap())]);
                assert_eq!(ask(&app, post.map(|_| form.body.into())).await.body, "true");
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn with_its_session_hidden_a_page_is_shared() {
    let offers = Counter::default();
    let app = forms(without_sessions(readme().public()), offers.clone());
    let cookie = ask(&app, request("/form", &[])).await.header("set-cookie");
    let cookie = [("cookie", cookie.split(';').next().unwrap())];
    let got = ask_all(&app, (0..50).map(|n| request("/offers", &cookie[..n % 2]))).await;
    assert_eq!((bodies(&got), offers.count()), (vec!["1"; 50], 1));
}

#[tokio::test(start_paused = true)]
async fn a_pages_nonce_matches_its_header() {
    #[derive(Clone)]
    struct Nonce(usize);

    for guard in default_and_public().into_iter().chain([readme().hide_extension::<Nonce>()]) {
        let nonces = Counter::default();
        let add_nonce = move |mut request: Request, next: Next| {
            let nonce = nonces.next();
            request.extensions_mut().insert(Nonce(nonce));
            let policy = [("content-security-policy", format!("script-src 'nonce-{nonce}'"))];
            async move { (policy, next.run(request).await) }
        };
        let page = async |Extension(nonce): Extension<Nonce>| slowly(nonce.0.to_string()).await;
        let app =
            Router::new().route("/", get(page)).layer(guard.build()).layer(from_fn(add_nonce));
        for _round in 0..2 {
            for got in ask_all(&app, (0..20).map(|_| request("/", &[]))).await {
                let policy = got.header("content-security-policy");
                assert_eq!(policy, format!("script-src 'nonce-{}'", got.body));
            }
        }
    }
}

const INSIDER: &str = "10.0.0.1";
const CALLERS: [&str; 3] = [INSIDER, "203.0.113.2", "203.0.113.3"];

/// Sends four visits from [`CALLERS`] in every order, in turn and at once. Only the insider gets in.
async fn assert_only_the_insider_gets_in(
    app: impl Fn(Builder<Http>) -> Router,
    from: impl Fn(&str, &str) -> Request<Body>,
) {
    for order in 0..81 {
        let callers = [1, 3, 9, 27].map(|place| CALLERS[order / place % 3]);
        let expected = callers.map(|caller| if caller == INSIDER { 200 } else { 403 });
        for (in_turn, at_once) in default_and_public().into_iter().zip(default_and_public()) {
            let (in_turn, at_once) = (app(in_turn), app(at_once));
            for path in ["/admin/1", "/admin/2", "/admin/1"] {
                for (caller, expected) in callers.into_iter().zip(expected) {
                    assert_eq!(
                        ask(&in_turn, from(path, caller)).await.status,
                        expected,
                        "{callers:?}"
                    );
                }
                let got = ask_all(&at_once, callers.map(|caller| from(path, caller))).await;
                assert!(got.iter().map(|got| got.status).eq(expected), "{callers:?}: {got:?}");
            }
        }
    }
}

async fn admit(is_admitted: bool) -> StatusCode {
    slowly(if is_admitted { StatusCode::OK } else { StatusCode::FORBIDDEN }).await
}

fn from_peer(path: &str, caller: &str) -> Request<Body> {
    let mut request = request(path, &[]);
    request.extensions_mut().insert(ConnectInfo(SocketAddr::new(caller.parse().unwrap(), 4000)));
    request
}

#[tokio::test(start_paused = true)]
async fn a_page_for_one_peer_stays_its_own() {
    let page = |ConnectInfo(peer): ConnectInfo<SocketAddr>| admit(peer.ip().to_string() == INSIDER);
    let app =
        |guard: Builder<Http>| Router::new().route("/admin/{id}", get(page)).layer(guard.build());
    assert_only_the_insider_gets_in(app, from_peer).await;
}

#[tokio::test(start_paused = true)]
async fn a_page_for_one_forwarded_address_stays_its_own() {
    for name in ["x-forwarded-for", "x-real-ip", "cf-connecting-ip"] {
        let page = move |headers: HeaderMap| admit(headers[name] == INSIDER);
        let app = |guard: Builder<Http>| {
            Router::new().route("/admin/{id}", get(page)).layer(guard.build())
        };
        assert_only_the_insider_gets_in(app, |path, caller| request(path, &[(name, caller)])).await;
    }
}

#[tokio::test(start_paused = true)]
async fn a_page_for_requests_that_passed_no_proxy_stays_inside() {
    let page = |headers: HeaderMap| admit(!headers.contains_key("x-forwarded-for"));
    let app =
        |guard: Builder<Http>| Router::new().route("/admin/{id}", get(page)).layer(guard.build());
    let from = |path: &str, caller: &str| {
        let mut request = from_peer(path, "127.0.0.1");
        if caller != INSIDER {
            request.headers_mut().insert("x-forwarded-for", caller.parse().unwrap());
        }
        request
    };
    assert_only_the_insider_gets_in(app, from).await;
}

#[tokio::test(start_paused = true)]
async fn a_page_that_hides_from_outsiders_stays_open_to_its_address() {
    let page = async |headers: HeaderMap| {
        slowly(if headers["x-forwarded-for"] == INSIDER {
            StatusCode::OK
        } else {
            StatusCode::NOT_FOUND
        })
        .await
    };
    for guard in default_and_public() {
        let app = Router::new().route("/", get(page)).layer(guard.build());
        for caller in [1, 0, 2, 0, 1, 0].map(|caller| CALLERS[caller]) {
            let got = ask(&app, request("/", &[("x-forwarded-for", caller)])).await;
            assert_eq!(got.status, if caller == INSIDER { 200 } else { 404 });
            sleep(secs(150)).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn under_public_add_to_key_speaks_only_for_the_extension_that_it_reads() {
    let by_language = readme().public().add_to_key(|it| Some(text(&it.headers, "accept-language")));
    assert_each_their_own(&user_pages(by_language), 5).await;
    let by_user =
        readme().public().add_to_key(|it| it.extensions.get::<User>().map(|user| user.0.clone()));
    let app = user_pages(by_user);
    assert_each_their_own(&app, 5).await;
    assert_eq!(
        ask(&app, request("/me", &[("authorization", "user1")])).await.cache_status(),
        "hit"
    );
}

#[tokio::test(start_paused = true)]
async fn a_redirect_back_gets_its_referer() {
    for (vary, first_right) in [(&[][..], 1), (&[("vary", "referer")], 0)] {
        let site = Site::new(readme(), move |_, request| {
            response(
                303,
                &[&[("location", &*text(&request.headers, "referer"))], vary].concat(),
                (),
            )
        });
        for number in 0..5 {
            let from = format!("/page/{number}");
            let got = site.send("/language/de", &[("referer", &from)]).await;
            assert_eq!(got.header("location") == from, number >= first_right);
            sleep(secs(10)).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_link_that_works_once_records_the_true_address() {
    let seen = Arc::<Mutex<Vec<String>>>::default();
    let record = seen.clone();
    let confirm = async move |Path(token): Path<u32>, headers: HeaderMap| {
        record.lock().unwrap().push(format!("{token} {}", text(&headers, "x-forwarded-for")));
        slowly("confirmed").await
    };
    let app = Router::new().route("/confirm/{token}", get(confirm)).layer(readme().build());
    for (token, address) in CALLERS.into_iter().enumerate() {
        let headers = [("x-forwarded-for", address), ("referer", "https://mail.test/")];
        assert_eq!(ask(&app, request(&format!("/confirm/{token}"), &headers)).await.status, 200);
    }
    assert_eq!(*seen.lock().unwrap(), ["0 10.0.0.1", "1 203.0.113.2", "2 203.0.113.3"]);
}

#[tokio::test(start_paused = true)]
async fn addresses_cost_one_more_call_for_a_route_and_not_for_each_url() {
    let calls = Counter::default();
    let counter = calls.clone();
    let page = async move || slowly(counter.next().to_string()).await;
    let app = Router::new().route("/items/{id}", get(page)).layer(readme().build());
    for id in 0..20 {
        let from = |n| from_peer(&format!("/items/{id}"), &format!("203.0.113.{n}"));
        ask_all(&app, (0..50).map(from)).await;
    }
    assert_eq!(calls.count(), 20 + 1);
}

tokio::task_local!(static USER: String);

#[tokio::test(start_paused = true)]
async fn a_user_in_a_task_local_gets_their_own_page() {
    let or_401 = || {
        get(async || {
            slowly(USER.try_with(String::clone).map_err(|_| StatusCode::UNAUTHORIZED)).await
        })
    };
    let or_panic = || get(async || slowly(USER.get()).await);
    let identify = async |mut request: Request, next: Next| {
        USER.scope(take_token(&mut request), next.run(request)).await
    };
    for page in [or_401(), or_panic(), or_panic().layer(CatchPanicLayer::new())] {
        for guard in default_and_public() {
            let app = Router::new()
                .route("/me", page.clone())
                .layer(guard.build())
                .layer(from_fn(identify));
            assert_each_their_own(&app, 10).await;
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_shared_redirect_keeps_each_callers_own_parameters() {
    let moved = async |uri: Uri| {
        let query = uri.query().map(|query| format!("?{query}")).unwrap_or_default();
        slowly(Redirect::permanent(&format!("/new{query}"))).await
    };
    let queries =
        ["?utm_source=ann", "?utm_source=bob", "", "?a=1&utm_id=1", "?a=1", "?a=1&fbclid=x"];
    for guard in [readme().ignore_query_param("utm_*"), readme().public()] {
        let guard = guard.build();
        let app = Router::new().route("/old", get(moved)).layer(guard.clone());
        for _round in 0..2 {
            let got =
                ask_all(&app, queries.map(|query| request(&format!("/old{query}"), &[]))).await;
            for (got, query) in got.iter().zip(queries) {
                assert_eq!(got.header("location"), format!("/new{query}"));
            }
        }
        assert_eq!(guard.stats().origin_calls, 2);
    }
}

#[tokio::test(start_paused = true)]
async fn a_withdrawn_page_does_not_return_when_the_origin_fails() {
    for withdrawal in [403, 401, 302, 404, 410, 451] {
        // The page is withdrawn at a refresh in the background, or at one that its caller awaits.
        for age in [70, 200] {
            let status = Arc::new(Mutex::new(200));
            let now = status.clone();
            let site = Site::new(usual().stale_if_error(secs(3600)), move |_, _| {
                response(*now.lock().unwrap(), &[], ())
            });
            site.get().await;
            sleep(secs(age)).await;
            *status.lock().unwrap() = withdrawal;
            site.get().await;
            sleep(secs(1)).await;
            *status.lock().unwrap() = 503;
            for _ in 0..5 {
                assert_eq!(site.get().await.status, 503, "{withdrawal} at {age} s");
                sleep(secs(10)).await;
            }
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_write_or_a_purge_reaches_every_spelling_of_its_url() {
    for guard in default_and_public() {
        let site = Site::versions(guard, 200, &[]);
        let list = async || site.send("http://shop/items?sort=new&page=1&gclid=a", &[]).await.body;
        assert_eq!(list().await, "v1");
        site.send("POST http://shop/items", &[]).await;
        assert_eq!(list().await, "v3");
        site.guard.invalidate_url("http://shop/items?page=1&sort=new").await.unwrap();
        assert_eq!(list().await, "v4");
        site.guard.invalidate_url("http://shop/items?page=2&sort=new").await.unwrap();
        assert_eq!(list().await, "v4");
    }
}

#[tokio::test(start_paused = true)]
async fn a_client_that_a_layer_chooses_for_each_tenant_is_never_taken_for_everyones() {
    use hyper_util::client::legacy::Client;

    let choose_client = async |mut request: Request, next: Next| {
        take_token(&mut request);
        let client = Client::builder(hyper_util::rt::TokioExecutor::new()).build_http::<Body>();
        request.extensions_mut().insert(client);
        next.run(request).await
    };
    for guard in default_and_public() {
        let calls = Counter::default();
        let page = get(move || slowly(calls.next().to_string()));
        let app = Router::new().route("/", page).layer(guard.build()).layer(from_fn(choose_client));
        let tenants = ["a", "b"].map(|tenant| request("/", &[("authorization", tenant)]));
        assert_eq!(bodies(&ask_all(&app, tenants).await), ["1", "2"]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_link_that_sends_its_visitor_back_does_so_from_the_first_click_with_one_call_each() {
    for has_address in [false, true] {
        let site = Site::new(readme(), |_, request| match request.uri.path() {
            "/back" => {
                let back = request.headers.get("referer").map_or("/", |it| it.to_str().unwrap());
                response(302, &[("location", back)], ())
            }
            _ => response(200, &[], text(&request.headers, "referer")),
        });
        let click = |path, visitor: usize| {
            let (referer, address) = (format!("/from/{visitor}"), format!("10.0.0.{visitor}"));
            let headers = [
                ("sec-fetch-mode", "navigate"),
                ("sec-fetch-site", "same-origin"),
                ("referer", &referer),
                ("x-real-ip", &address),
            ];
            request(path, &headers[..3 + usize::from(has_address)])
        };
        for visitors in [0..1, 1..20] {
            let got = site.all(visitors.clone().map(|visitor| click("/back", visitor))).await;
            assert!(
                visitors
                    .zip(got)
                    .all(|(visitor, got)| got.header("location") == format!("/from/{visitor}"))
            );
        }
        assert_eq!(site.calls(), 20);
        let got = site.all((0..20).map(|visitor| click("/page", visitor))).await;
        assert_eq!(
            (&bodies(&got)[1..], site.calls()),
            (&[""; 19][..], 22),
            "a page is shared without it"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_visitor_who_clicks_the_same_link_again_gets_a_hit() {
    let calls = Counter::default();
    let page = {
        let calls = calls.clone();
        async move || calls.next().to_string()
    };
    let app = Router::new().route("/", get(page)).layer(readme().build());
    let click =
        [("sec-fetch-mode", "navigate"), ("sec-fetch-site", "same-origin"), ("referer", "/from")];
    for _ in 0..3 {
        assert_eq!(ask(&app, request("/", &click)).await.body, "1");
    }
}
