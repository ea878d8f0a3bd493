//! The shop's routes. They know of the guard only to tag pages and to invalidate them.

use axum::extract::{Form, Path, State};
use axum::response::{IntoResponse, Redirect, Response};
use axum::routing::{get, post};
use axum::{Extension, Router};
use axum_extra::extract::CookieJar;
use axum_extra::extract::cookie::{Cookie, SameSite};
use http::StatusCode;
use maud::{DOCTYPE, Markup, html};
use serde::Deserialize;
use tower_stampede::{StampedeGuardLayer, Tags};

use crate::database::{Database, Product};

#[derive(Clone)]
pub struct Shop {
    pub database: Database,
    pub guard: StampedeGuardLayer,
}

pub fn routes(shop: Shop) -> Router {
    Router::new()
        .route("/", get(featured))
        .route("/products/{id}", get(product))
        .route("/products/{id}/price", post(set_price))
        .route("/cart", get(cart))
        .route("/cart/{id}", post(add_to_cart))
        .with_state(shop)
}

fn tag(id: u32) -> String {
    format!("product:{id}")
}

/// Tagged with each product on it, so that a change to any of them invalidates it.
async fn featured(State(shop): State<Shop>) -> Result<Response, Problem> {
    let products = shop.database.featured().await?;
    let tags = Tags::new(products.iter().map(|product| tag(product.id)));
    Ok((Extension(tags), page("Featured", list(&products, "sold"))).into_response())
}

async fn product(State(shop): State<Shop>, Path(id): Path<u32>) -> Result<Response, Problem> {
    let product = shop.database.product(id).await?.ok_or(Problem::NoSuchProduct)?;
    let content = html! {
        p { (price(product.cents)) ", " (product.sold) " sold" }
        form method="post" action={ "/cart/" (id) } { button { "Add to cart" } }
        form method="post" action={ "/products/" (id) "/price" } {
            label { "Price in cents " input name="cents" type="number" min="0" required value=(product.cents); }
            " " button { "Change the price" }
        }
    };
    Ok((Extension(Tags::new([tag(id)])), page(&product.name, content)).into_response())
}

#[derive(Deserialize)]
struct NewPrice {
    cents: u32,
}

/// A real shop would check who is asking.
async fn set_price(
    State(shop): State<Shop>,
    Path(id): Path<u32>,
    Form(new): Form<NewPrice>,
) -> Result<Redirect, Problem> {
    shop.database.set_price(id, new.cents).await?.then_some(()).ok_or(Problem::NoSuchProduct)?;
    // After the write, or a fill could store the old price again.
    if let Err(error) = shop.guard.invalidate_tag(tag(id)).await {
        tracing::warn!("{error}");
    }
    Ok(Redirect::to(&format!("/products/{id}")))
}

async fn cart(State(shop): State<Shop>, cookies: CookieJar) -> Result<Response, Problem> {
    let visitor = cookies.get("visitor").map_or("", Cookie::value).to_owned();
    let products = shop.database.cart(visitor).await?;
    // For any other cache on the way.
    Ok((
        [("cache-control", "private, no-store")],
        page("Your cart", list(&products, "in the cart")),
    )
        .into_response())
}

async fn add_to_cart(
    State(shop): State<Shop>,
    Path(id): Path<u32>,
    cookies: CookieJar,
) -> Result<(CookieJar, Redirect), Problem> {
    let known = cookies.get("visitor").map(Cookie::value).filter(|visitor| !visitor.is_empty());
    let visitor = known.map_or_else(|| rand::random::<u128>().to_string(), str::to_owned);
    shop.database
        .add_to_cart(visitor.clone(), id)
        .await?
        .then_some(())
        .ok_or(Problem::NoSuchProduct)?;
    let cookie =
        Cookie::build(("visitor", visitor)).path("/").http_only(true).same_site(SameSite::Lax);
    Ok((cookies.add(cookie), Redirect::to("/cart")))
}

fn page(title: &str, content: Markup) -> Markup {
    html! {
        (DOCTYPE)
        html lang="en" {
            meta charset="utf-8";
            title { (title) }
            style { "body { font: 16px/1.8 system-ui; max-width: 40em; margin: 2em auto } form { margin: 1em 0 }" }
            nav { a href="/" { "Featured" } " · " a href="/cart" { "Cart" } " · " a href="/dashboard" { "Dashboard" } }
            h1 { (title) }
            (content)
        }
    }
}

fn list(products: &[Product], counted: &str) -> Markup {
    html! {
        @if products.is_empty() { p { "Nothing here yet." } }
        ul {
            @for product in products {
                li {
                    a href={ "/products/" (product.id) } { (product.name) }
                    ", " (price(product.cents)) ", " (product.sold) " " (counted)
                }
            }
        }
    }
}

fn price(cents: u32) -> String {
    format!("€{}.{:02}", cents / 100, cents % 100)
}

enum Problem {
    NoSuchProduct,
    Database(rusqlite::Error),
}

impl From<rusqlite::Error> for Problem {
    fn from(error: rusqlite::Error) -> Self {
        Self::Database(error)
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        match self {
            Self::NoSuchProduct => {
                (StatusCode::NOT_FOUND, "There is no such product.").into_response()
            }
            // A 5xx, so that the guard serves a stale page in its place.
            Self::Database(error) => {
                tracing::debug!("the database failed: {error}");
                (StatusCode::INTERNAL_SERVER_ERROR, "The database is not answering.")
                    .into_response()
            }
        }
    }
}
