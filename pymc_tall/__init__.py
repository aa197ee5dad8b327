"""PyMC step methods for tall data. The names in ``__all__`` are public; all else is private."""

from importlib.metadata import version

from pymc_tall._errors import BadDataError, NotTallError, TallWarning
from pymc_tall.diagnostics.audit import audit
from pymc_tall.diagnostics.compare import compare
from pymc_tall.diagnostics.evidence import evidence
from pymc_tall.diagnostics.laplace import laplace
from pymc_tall.diagnostics.loo import loo, score
from pymc_tall.diagnostics.plots import plot_cost, plot_decision
from pymc_tall.diagnostics.predict import predict
from pymc_tall.diagnostics.predictive_check import predictive_check
from pymc_tall.diagnostics.totals import total_log_likelihood
from pymc_tall.kernels.accept.decision import Decision
from pymc_tall.shards.sample import sample_shards
from pymc_tall.steps.approximate import AusterityMH, MinibatchBarker, NaiveMH
from pymc_tall.steps.confidence import ConfidenceMH
from pymc_tall.steps.exact import DelayedAcceptanceMH, ExactMH, FireflyMC, PseudoMarginalMH
from pymc_tall.steps.piecewise import BouncyParticle, ZigZag
from pymc_tall.steps.schedules import PolynomialDecay
from pymc_tall.steps.stochastic import SGHMC, SGLD
from pymc_tall.steps.subsampled import SubsampledMH

__all__ = [
    "SGHMC",
    "SGLD",
    "AusterityMH",
    "BadDataError",
    "BouncyParticle",
    "ConfidenceMH",
    "Decision",
    "DelayedAcceptanceMH",
    "ExactMH",
    "FireflyMC",
    "MinibatchBarker",
    "NaiveMH",
    "NotTallError",
    "PolynomialDecay",
    "PseudoMarginalMH",
    "SubsampledMH",
    "TallWarning",
    "ZigZag",
    "audit",
    "compare",
    "evidence",
    "laplace",
    "loo",
    "plot_cost",
    "plot_decision",
    "predict",
    "predictive_check",
    "sample_shards",
    "score",
    "total_log_likelihood",
]
__version__ = version("pymc_tall")
