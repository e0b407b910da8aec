"""The stored tags and field names, and the Python classes and attributes that they map to.

The strings define the file format, and must not change when a class or attribute is renamed: update
only the class or keyword. A new field needs an entry here, and a backward-compatible default.
"""

from jaxnb.core.bags import Bags, Subspace
from jaxnb.core.calibration import Calibrator
from jaxnb.core.config import Config, Family
from jaxnb.core.data import Block, Data, Rows
from jaxnb.core.ensemble import Ensemble, Model
from jaxnb.datasets import Simulated
from jaxnb.evaluate.cross_validation import CrossValidation, RegressionCrossValidation
from jaxnb.evaluate.drift import Drift
from jaxnb.evaluate.inspection import Members
from jaxnb.evaluate.metrics import Metrics
from jaxnb.evaluate.out_of_bag import Curve, Tuning
from jaxnb.evaluate.reasons import Explanation
from jaxnb.evaluate.uncertainty import Uncertainty
from jaxnb.inspection.points import PointsTable
from jaxnb.inspection.scorecard import Bin
from jaxnb.learners.additive import grid as additive
from jaxnb.learners.additive.controls import ColumnRule, Controls
from jaxnb.learners.additive.learner import Additive
from jaxnb.learners.additive.tabulation import AdditiveMember, TermTable
from jaxnb.learners.binning import Bins
from jaxnb.learners.blend.by_length import ByLength
from jaxnb.learners.blend.embedding import Embedding, View
from jaxnb.learners.blend.mixture import Mixture, MixtureMember
from jaxnb.learners.blend.rotated import Hinges, Rotated, RotatedMember
from jaxnb.learners.blend.weighted import Weighted, WeightedMember
from jaxnb.learners.filtered import Filtered
from jaxnb.learners.naive_bayes.discrete import LogOdds, Rate
from jaxnb.learners.naive_bayes.gaussian import Normal, Reference
from jaxnb.learners.naive_bayes.kde import Grid
from jaxnb.learners.naive_bayes.learner import Member, NaiveBayes
from jaxnb.learners.naive_bayes.likelihood import Density, Sums
from jaxnb.learners.tree.learner import Tree, TreeShared
from jaxnb.learners.tree.nodes import Nodes
from jaxnb.model.params import Grouping, Params
from jaxnb.storage.record_type import RecordType
from jaxnb.stream.state import Stream, StreamStatistics
from jaxnb.tables.calendar import CalendarColumn
from jaxnb.tables.histograms import Distributions, Histograms, ScoreDistribution
from jaxnb.tables.labels import Labels
from jaxnb.tables.profile import Profile
from jaxnb.tables.scaling import Scaler
from jaxnb.tables.schema import Categories, Schema
from jaxnb.tables.targets import NumericTarget
from jaxnb.tables.time_zones import TimeZone
from jaxnb.theory import Bounds, Moments
from jaxnb.training.selection import Separate, SeparateMember

VERSION = 5

# The only classes that a file can make `load` instantiate.
RECORDS: dict[str, RecordType] = {
    "params": RecordType(
        Params,
        model="model",
        units="units",
        schema="schema",
        profile="profile",
        grouping="grouping",
        distributions="distributions",
    ),
    "model": RecordType(
        Model, ensembles="ensembles", class_size="class_size", calibrator="combiner"
    ),
    "units": RecordType(Scaler, exponent="exponent", origin="origin"),
    "profile": RecordType(Profile, missing="missing", bounds="bounds"),
    "distributions": RecordType(Distributions, columns="columns", scores="scores"),
    "histograms": RecordType(Histograms, edges="edges", counts="counts"),
    "score_distribution": RecordType(ScoreDistribution, histograms="histograms", mean="mean"),
    "grouping": RecordType(
        Grouping, grouped_row_count="grouped_row_count", group_count="group_count"
    ),
    "schema": RecordType(
        Schema,
        names="names",
        likelihoods="likelihoods",
        categories="categories",
        dates="dates",
        target="labels",
        date_orders="date_orders",
        decimal_marks="decimal_marks",
        calendar="calendar",
        time_zones="time_zones",
        has_offset="has_offset",
    ),
    "calendar_column": RecordType(CalendarColumn, source="source", field="field"),
    "time_zone": RecordType(TimeZone, name="name", transitions="transitions", offsets="offsets"),
    "labels": RecordType(Labels, values="values", dtype="dtype"),
    "numeric_target": RecordType(NumericTarget, loss="loss", origin="origin"),
    "categories": RecordType(
        Categories,
        column="column",
        values="values",
        ordered="ordered",
        original_values="original_values",
        dropped_fraction="dropped_fraction",
    ),
    "ensemble": RecordType(
        Ensemble, family="family", shared="shared", members="members", masks="masks"
    ),
    "combiner": RecordType(
        Calibrator, weight="weight", bias="bias", confusion="confusion", raw_fraction="trust"
    ),
    "family": RecordType(
        Family,
        learner="learner",
        rows="rows",
        columns="columns",
        n_members="n_members",
        pooling="pooling",
    ),
    "subspace": RecordType(Subspace, fraction="fraction", screen="screen"),
    "naive_bayes": RecordType(
        NaiveBayes, ddof="ddof", alpha="alpha", prior="prior", variance_prior="variance_prior"
    ),
    "naive_bayes_member": RecordType(Member, prior="prior", columns="columns", blocks="blocks"),
    "density": RecordType(
        Density, slope="slope", offset="offset", mean="mean", variance="variance"
    ),
    "normal": RecordType(Normal, mean="mean", variance="variance"),
    "rate": RecordType(Rate, mean="mean"),
    "log_odds": RecordType(LogOdds, log_odds="log_odds"),
    "bins": RecordType(
        Bins, quantiles="quantiles", numeric="numeric", column="column", first="first"
    ),
    "separate": RecordType(Separate, learner="learner"),
    "own": RecordType(
        SeparateMember, member="member", shared="shared", scale="scale", shift="shift"
    ),
    "gaussian_reference": RecordType(Reference, center="centre", variance_floor="variance_floor"),
    "kde_grid": RecordType(
        Grid, center="centre", scale="scale", start="start", knots_per_unit="knots_per_unit"
    ),
    "embedding": RecordType(
        Embedding,
        quantiles="quantiles",
        value_scaler="inner",
        score_scaler="outer",
        numeric="numeric",
        indicators="indicators",
    ),
    "weighted": RecordType(Weighted),
    "weighted_member": RecordType(WeightedMember, prior="prior", evidence="evidence"),
    "view": RecordType(View, coordinates="coordinates", mean="middle"),
    "hinges": RecordType(Hinges, scale="scale", directions="directions", offsets="offsets"),
    "rotated": RecordType(Rotated),
    "rotated_member": RecordType(
        RotatedMember,
        prior="prior",
        view="view",
        hinges="hinges",
        coefficients="coefficients",
        offset="offset",
    ),
    "mixture": RecordType(Mixture, metric_steps="metric_steps"),
    "mixture_member": RecordType(
        MixtureMember,
        prior="prior",
        view="view",
        scale="scale",
        centers="centres",
        counts="counts",
        typical_distance="reach",
    ),
    "additive": RecordType(
        Additive,
        searches="searches",
        monotone="monotone",
        prior="prior",
        loss="loss",
        controls="controls",
    ),
    "additive_controls": RecordType(
        Controls,
        max_total_bins="max_total_bins",
        max_bins="max_bins",
        bin_edges="bin_edges",
        special_values="special_values",
        max_pairs="max_pairs",
        pairs="pairs",
        prunes_pairs="prunes_pairs",
        rules="rules",
    ),
    "column_rule": RecordType(
        ColumnRule,
        column="column",
        edges="edges",
        special_values="special_values",
        is_date="is_date",
    ),
    "additive_grid": RecordType(
        additive.Grid,
        bins="bins",
        interaction_bins="coarse",
        bin_medians="middle",
        bases="shapes",
        edge_tolerance="edge_tolerance",
        special_values="special_values",
        edge_digits="edge_digits",
    ),
    "scorecard": RecordType(
        AdditiveMember,
        prior="prior",
        bias="bias",
        columns="columns",
        pairs="pairs",
        interactions="of_pairs",
    ),
    "table": RecordType(TermTable, scores="points", error="error", rows="rows"),
    "filtered": RecordType(Filtered, filter="filter", learner="learner"),
    "tree": RecordType(
        Tree,
        criterion="criterion",
        max_depth="max_depth",
        min_leaf_weight="min_leaf_weight",
        columns_per_node="columns_per_node",
    ),
    "tree_shared": RecordType(TreeShared, presorted="orders", n_classes="n_classes"),
    "tree_nodes": RecordType(
        Nodes,
        left="left",
        column="column",
        threshold="threshold",
        missing_right="missing_right",
        list_start="list_start",
        list_stop="list_stop",
        listed_right="listed_right",
        codes="codes",
        labels="labels",
        weights="weights",
    ),
    "stream": RecordType(
        Stream,
        keys="keys",
        cfg="cfg",
        next_row="next_row",
        n_batches="n_batches",
        schema="schema",
        guessed="guessed",
        tally="tally",
    ),
    "config": RecordType(
        Config,
        families="families",
        likelihood="likelihood",
        calibration="calibration",
        n_classes="n_classes",
        n_levels="n_levels",
        labels="labels",
        calendar="calendar",
    ),
    "tally": RecordType(
        StreamStatistics,
        class_size="class_size",
        class_weight="class_weight",
        blocks="blocks",
        extremes="extremes",
    ),
    "sums": RecordType(Sums, weight="weight", draws="draws", features="features"),
    # The remaining records occur only in pickles: settings, custom learners' data, and results.
    "by_length": RecordType(ByLength, short="short", long="long", most_rows="most_rows"),
    "block": RecordType(
        Block,
        likelihood="likelihood",
        columns="columns",
        levels="levels",
        depth="depth",
        ordered="ordered",
        spans_all_columns="is_whole",
    ),
    "data": RecordType(
        Data, values="values", blocks="blocks", complete="complete", rows="rows", exact="exact"
    ),
    "rows": RecordType(
        Rows,
        source="source",
        label="label",
        weight="weight",
        rank="rank",
        group="group",
        class_start="class_start",
        class_size="class_size",
        representatives="leaders",
        quantile_rows="typical",
        target="target",
        offset="offset",
    ),
    "bags": RecordType(Bags, rows="rows", columns="columns"),
    "cross_validation": RecordType(
        CrossValidation,
        accuracy="accuracy",
        f1_weighted="f1_weighted",
        log_loss="log_loss",
        brier="brier",
        posterior="posterior",
        fold="fold",
        classes="classes",
        auc="auc",
    ),
    "regression_cross_validation": RecordType(
        RegressionCrossValidation,
        rmse="rmse",
        mae="mae",
        r2="r2",
        deviance="deviance",
        prediction="prediction",
        fold="fold",
        loss="loss",
    ),
    "curve": RecordType(
        Curve,
        n_members="n_members",
        accuracy="accuracy",
        f1_weighted="f1_weighted",
        log_loss="log_loss",
        brier="brier",
    ),
    "tuning": RecordType(
        Tuning,
        cfg="cfg",
        feature_fraction="feature_fraction",
        n_members="n_members",
        scores="scores",
        curve="curve",
    ),
    "metrics": RecordType(
        Metrics, accuracy="accuracy", f1_weighted="f1_weighted", log_loss="log_loss", brier="brier"
    ),
    "uncertainty": RecordType(
        Uncertainty, spread="spread", standard_error="standard_error", label_change="label_change"
    ),
    "drift": RecordType(
        Drift,
        columns="columns",
        missing="missing",
        training_missing="training_missing",
        unseen="unseen",
        out_of_range="out_of_range",
        training_low="training_low",
        training_high="training_high",
        new_levels="new_levels",
        dates="dates",
        n_rows="n_rows",
        training_unseen="training_unseen",
        psi="psi",
        score_psi="score_psi",
        mean_prediction="mean_prediction",
        training_mean_prediction="training_mean_prediction",
        outputs="outputs",
        is_score_estimated="is_score_estimated",
    ),
    "points_table": RecordType(
        PointsTable,
        event="event",
        base_score="base_score",
        base_odds="base_odds",
        pdo="pdo",
        entries="entries",
        indexer="indexer",
    ),
    "explanation": RecordType(
        Explanation,
        baseline="baseline",
        contributions="contributions",
        columns="columns",
        classes="classes",
        scale="scale",
        terms="terms",
        values="values",
    ),
    "members": RecordType(
        Members, mean="mean", variance="variance", columns="columns", prior="prior"
    ),
    "scorecard_bin": RecordType(
        Bin,
        indices="place",
        levels="levels",
        low="low",
        high="high",
        tolerance="tolerance",
        excluded="excluded",
    ),
    "simulated": RecordType(Simulated, X="X", y="y", posterior="posterior"),
    "moments": RecordType(Moments, variance="variance", correlation="correlation"),
    "bounds": RecordType(Bounds, paper="paper", corrected="corrected"),
}
TAGS: dict[type, str] = {record.cls: tag for tag, record in RECORDS.items()}
