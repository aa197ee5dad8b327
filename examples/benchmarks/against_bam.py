"""An additive model beside mgcv::bam, which gives a point estimate with a Gaussian approximation.

It needs Rscript and mgcv on the PATH, as from conda-forge's r-mgcv.
"""

import subprocess
import tempfile
import time

import pymc as pm
import structured

import pymc_tall as tall

R_CODE = """
t <- read.csv(commandArgs(TRUE)[1], stringsAsFactors = TRUE)
form <- late ~ s(hour, bs = "ps", k = 20) + s(distance, bs = "ps", k = 20) +
  s(day, bs = "cr", k = 120) + s(carrier, bs = "re")
cat(system.time(mgcv::bam(form, binomial, t, discrete = TRUE, nthreads = 2))[["elapsed"]])
"""

if __name__ == "__main__":
    with tempfile.NamedTemporaryFile(suffix=".csv") as file:
        structured.additive_table(1).to_csv(file.name)
        output = subprocess.check_output(["Rscript", "-", file.name], input=R_CODE, text=True)
    print(f"bam: {float(output):.1f} s")
    with pm.Model() as model:
        structured.additive(1)
        started, names = time.perf_counter(), [rv.name for rv in model.free_RVs]
        step = tall.ConfidenceMH()
        idata = pm.sample(step=step, chains=4, cores=2, var_names=names, progressbar=False)
    share = float(idata.sample_stats["rows_read"].mean()) / step.plan.rows
    print(
        f"ConfidenceMH: {time.perf_counter() - started:.1f} s, with {step.plan.seconds:.1f} s of set-up"
    )
    print(f"A draw read {share:.1%} of the rows.")
