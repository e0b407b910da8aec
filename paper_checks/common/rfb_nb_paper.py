"""The datasets and results of Phatcharathada and Srisuradetchai (2025), doi 10.3390/asi8040094."""

from typing import NamedTuple


class BestScores(NamedTuple):
    """The best (method, value) by each metric: the only per-dataset results in the paper's text."""

    accuracy: tuple[str, float]
    f1_weighted: tuple[str, float]


RF, RFB_NB, RF_NB, NB, KNN = "Forest", "RFB-NB", "RF-NB", "NB", "KNN"

MEANS = {
    "accuracy": {RF: 0.8061, RFB_NB: 0.7869, RF_NB: 0.7798, NB: 0.7672, KNN: 0.7494},
    "f1_weighted": {RF: 0.7979, RFB_NB: 0.7841, RF_NB: 0.7726, NB: 0.7758, KNN: 0.7579},
}

DATASETS = {
    "wdbc": BestScores((RF, 0.958), (RF, 0.957)),
    "pima": BestScores((RFB_NB, 0.753), (NB, 0.748)),
    "heart": BestScores((RFB_NB, 0.848), (RFB_NB, 0.847)),
    "indian-liver-patient": BestScores((RF, 0.701), (RF, 0.677)),
    "hepatitis-c": BestScores((RF, 0.947), (RF, 0.938)),
    "heart-failure": BestScores((NB, 0.796), (NB, 0.784)),
    "bank-marketing": BestScores((RF, 0.896), (RF, 0.872)),
    "german": BestScores((RF, 0.751), (RF, 0.732)),
    "telecom-churn": BestScores((NB, 0.550), (NB, 0.538)),
    "bike-sharing": BestScores((RF, 0.906), (RF, 0.906)),
    "ionosphere": BestScores((RF, 0.929), (RF, 0.928)),
    "waveform": BestScores((RF, 0.841), (RF, 0.840)),
    "room-occupancy": BestScores((KNN, 0.997), (KNN, 0.997)),
    "zoo": BestScores((RFB_NB, 0.960), (RFB_NB, 0.961)),
    "qsar-bioconcentration": BestScores((RF, 0.680), (RF, 0.665)),
    "secondary-mushroom": BestScores((RFB_NB, 0.583), (NB, 0.628)),
    "rice": BestScores((RF, 0.924), (RF, 0.924)),
    "seeds": BestScores((RF, 0.909), (RF, 0.909)),
    "wine-quality-white": BestScores((RF, 0.541), (RF, 0.491)),
    "car": BestScores((KNN, 0.915), (KNN, 0.905)),
}

# The public churn data have different class proportions from the paper's, and the paper gives no
# bin edges for the bike counts.
MISMATCHED_DATASETS = {"telecom-churn", "bike-sharing"}
# The rows are grouped by species, which a forest memorizes if the folds are shuffled. The paper's
# forest scores below 0.583, which implies that its folds were not shuffled.
UNSHUFFLED_DATASETS = {"secondary-mushroom"}
